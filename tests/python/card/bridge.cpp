// Serves every CPU tensor from PyTorch's CUDA allocator, and lets Python ask that allocator.
#include <cstdint>
#include <mutex>
#include <string>

#include <c10/core/CPUAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/PeerToPeerAccess.h>

namespace c10::cuda::_internal {
// libtorch_cuda calls this at its start.
void setHasPrimaryContext(bool (*)(DeviceIndex));
} // namespace c10::cuda::_internal

namespace {

namespace cache = c10::cuda::CUDACachingAllocator;

std::mutex lock;

void release(void *block) {
    std::lock_guard<std::mutex> guard(lock);
    cache::raw_delete(block);
}

struct Bridge final : c10::Allocator {
    c10::DataPtr allocate(size_t bytes) override {
        std::lock_guard<std::mutex> guard(lock);
        void *block = bytes > 0 ? cache::raw_alloc(bytes) : nullptr;
        return {block, block, release, c10::Device(c10::DeviceType::CPU)};
    }

    c10::DeleterFnPtr raw_deleter() const override {
        return release;
    }

    void copy_data(void *target, const void *source, size_t bytes) const override {
        default_copy_data(target, source, bytes);
    }
};

// Gives what it has thrown, or null.
template <typename Work> const char *attempt(Work work) {
    static std::string message;
    try {
        work();
        return nullptr;
    } catch (const c10::Error &error) {
        message = error.msg();
        return message.c_str();
    }
}

} // namespace

struct Statistics {
    int64_t flushes, refusals, allocated_bytes, peak_bytes, reserved_bytes;
};

extern "C" {

const char *card_install() {
    static Bridge bridge;
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    c10::cuda::detail::init_p2p_access_cache(1);
    c10::SetCPUAllocator(&bridge, UINT8_MAX);
    return attempt([] { cache::init(1); });
}

const char *card_read_statistics(Statistics *out) {
    return attempt([out] {
        auto all = cache::getDeviceStats(0);
        *out = {all.num_alloc_retries, all.num_ooms, all.allocated_bytes[0].current,
                all.allocated_bytes[0].peak, all.reserved_bytes[0].current};
    });
}

const char *card_reset_peak() {
    return attempt([] { cache::resetPeakStats(0); });
}

const char *card_empty_cache() {
    return attempt([] { cache::emptyCache(); });
}

const char *card_read_fraction(double *out) {
    return attempt([out] { *out = cache::getMemoryFraction(0); });
}

const char *card_set_fraction(double fraction) {
    return attempt([fraction] { cache::setMemoryFraction(fraction, 0); });
}
}
