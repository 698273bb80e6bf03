// Which of LibTorch's errors mean a lack of memory. Most have no type of their own, so the text
// decides, as in the Python package. Nothing here allocates.
#ifndef BATCHFIT_TORCH_CLASSIFY_HPP
#define BATCHFIT_TORCH_CLASSIFY_HPP

#include <initializer_list>
#include <stdexcept>

#include <c10/util/Exception.h>

#include <batchfit/cpp/failure.hpp>

namespace batchfit::libtorch {

namespace detail {

inline char lower(char letter) {
    return letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
}

inline bool is_in_word(char letter) {
    return letter == '_' || (letter >= '0' && letter <= '9') ||
           (lower(letter) >= 'a' && lower(letter) <= 'z');
}

// In a phrase, a space matches a space, an underscore, a hyphen or nothing, as in the names of
// status codes. A bar matches the edge of a word, and a star the rest of the line up to what
// follows it. A phrase has one star at most.
inline bool starts_at(const char *text, const char *at, const char *phrase) {
    const char *after_star = nullptr, *gap_end = nullptr;
    while (*phrase) {
        const char wanted = *phrase++;
        if (wanted == '*') {
            after_star = phrase;
            gap_end = at;
        } else if (wanted == ' ') {
            if (*at == ' ' || *at == '_' || *at == '-') at++;
        } else if (wanted == '|' ? (at > text && is_in_word(at[-1])) == is_in_word(*at)
                                 : lower(*at) != wanted) {
            if (!after_star || *gap_end == '\0' || *gap_end == '\n') return false;
            phrase = after_star;
            at = ++gap_end;
        } else if (wanted != '|') {
            at++;
        }
    }
    return true;
}

inline bool holds_any(const char *text, std::initializer_list<const char *> phrases) {
    for (const char *phrase : phrases)
        for (const char *at = text; *at; at++)
            if (starts_at(text, at, phrase)) return true;
    return false;
}

// The first match wins. A dead device outranks all else, since retrying on one is futile.
inline Failure classify_text(const char *text) {
    // clang-format off
    if (holds_any(text, {
            "illegal memory access", "illegal address", "illegal instruction", "misaligned address",
            "device side assert triggered", "cuda error assert", "hip error assert",
            "launch failure", "launch timed out", "launch timeout", "cuda error launch failed",
            "hardware stack error", "invalid program counter", "global/shared address space",
            "uncorrectable", "device lost", "device was lost", "device is lost", "gpu is lost",
            "fallen off the bus", "memory access fault", "invalid access of peer gpu memory",
            "cuda error: unknown error", "cuda driver error: unknown error"}))
        return Failure::device_lost;
    // These are about memory of other kinds, which no slice size frees, or about no memory at all.
    if (holds_any(text, {
            "out of shared memory", "allocate shared memory", "resource: shared memory",
            "dataloader worker", "unable to mmap", "could not create a primitive descriptor"}))
        return Failure::other;
    if (holds_any(text, {
            "out of memory", "out of device memory", "out of host memory", "out of gpu memory",
            "oom when allocating", "cuda oom|", "cuda error memory allocation", "alloc failed",
            "allocation failed", "allocation failure", "bad alloc", "resource exhausted",
            "can't allocate*memory", "cannot allocate*memory", "not enough memory",
            "failed to allocate*memory", "failed to allocate*bytes", "failed to allocate*workspace",
            "unable to allocate*memory", "insufficient memory", "invalid buffer size",
            "nvml success == *cudacachingallocator"}))
        return Failure::out_of_memory;
    if (holds_any(text, {
            "32 bit index", "batch size exceeds*6553", "batch size must be*6553", "|int max|",
            "|int32 max|", "numeric limits<int>::max", "numeric limits<int32 t>::max",
            "integer out of range", "invalid configuration argument", "error invalid configuration",
            "less than 2*32 elements", "less than 2*31 elements"}))
        return Failure::too_large;
    if (holds_any(text, {
            "internal assert failed*cachingallocator", "device not ready",
            "ur result error out of resources", "cublas status not initialized",
            "cublas status internal error", "cublas status execution failed",
            "cudnn status internal error", "cudnn status execution failed",
            "cudnn status not initialized", "cudnn status not supported|", "mha graph*execute",
            "cufft internal error", "cusolver status internal error", "cusolverdncreate",
            "cublascreate", "cusparsecreate", "unable to find a valid cudnn algorithm",
            "unable to find an engine", "could not create a primitive",
            "miopen status unknown error", "miopen status internal error"}))
        return Failure::suspect;
    // clang-format on
    return Failure::other;
}

} // namespace detail

// A Classifier. libtorch::Tuner uses it by itself; give it to a batchfit::Tuner in
// Config::classify.
inline Failure classify(const std::exception &exception) {
    if (dynamic_cast<const c10::OutOfMemoryError *>(&exception)) return Failure::out_of_memory;
    // These are mistakes in a program, whatever their text happens to quote.
    if (dynamic_cast<const std::logic_error *>(&exception) ||
        dynamic_cast<const c10::IndexError *>(&exception) ||
        dynamic_cast<const c10::TypeError *>(&exception))
        return Failure::other;
    // Its `what` would look up a backtrace, which takes time and memory.
    const auto *own = dynamic_cast<const c10::Error *>(&exception);
    return detail::classify_text(own ? own->what_without_backtrace() : exception.what());
}

} // namespace batchfit::libtorch

#endif
