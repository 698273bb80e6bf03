// Stands in front of PyTorch's CPU allocator, with a cap and a failure at the nth allocation.
// A refusal asks the real allocator for the impossible, so the error is PyTorch's own.
#include <algorithm>
#include <cstdint>
#include <mutex>
#include <unordered_map>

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

// A block is its own context, as with the real allocators. This outlives the last tensor.
auto &sizes = *new std::unordered_map<void *, int64_t>;

void release(void *data) {
    std::lock_guard<std::mutex> guard(lock);
    figures.live_bytes -= sizes[data];
    sizes.erase(data);
    c10::free_cpu(data);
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
        sizes[data] = bytes;
        return {data, data, release, c10::Device(c10::DeviceType::CPU)};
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
