// Stands in front of PyTorch's CPU allocator, with a cap and a failure at the nth allocation.
// A refusal asks the real allocator for the impossible, so the error is PyTorch's own.
#include <algorithm>
#include <cstdint>
#include <mutex>

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>

// The tests read and write these directly.
struct Figures {
    int64_t limit_bytes = INT64_MAX, fails_at = 0, live_bytes = 0, peak_bytes = 0, allocations = 0,
            refusals = 0;
};

namespace {

Figures figures;
std::mutex lock;

struct Block {
    void *data;
    int64_t bytes;
};

void release(void *context) {
    auto *block = static_cast<Block *>(context);
    std::lock_guard<std::mutex> guard(lock);
    figures.live_bytes -= block->bytes;
    c10::free_cpu(block->data);
    delete block;
}

struct CappedAllocator final : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        auto bytes = static_cast<int64_t>(size);
        std::lock_guard<std::mutex> guard(lock);
        if (bytes > 0 && (++figures.allocations == figures.fails_at ||
                          bytes > figures.limit_bytes - figures.live_bytes)) {
            figures.refusals++;
            size = size_t{1} << 62;
        }
        void *data = c10::alloc_cpu(size);
        figures.live_bytes += bytes;
        figures.peak_bytes = std::max(figures.peak_bytes, figures.live_bytes);
        return {data, new Block{data, bytes}, release, c10::Device(c10::DeviceType::CPU)};
    }

    void copy_data(void *target, const void *source, size_t bytes) const override {
        default_copy_data(target, source, bytes);
    }
};

} // namespace

extern "C" Figures *install_capped_allocator() {
    static CappedAllocator allocator;
    c10::SetCPUAllocator(&allocator, UINT8_MAX);
    return &figures;
}
