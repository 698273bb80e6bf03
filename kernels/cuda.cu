/* No thread waits for another or shares memory with one. That fixes the order of every sum, and
 * lets the tests run this same file on the host, one thread after another. */
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "launch.h"

#ifdef __CUDACC__
#define KERNEL(name)                                                                               \
    __global__ void __launch_bounds__(BF_THREADS) name(const __grid_constant__ bf_launch launch)
#define UNROLL _Pragma("unroll")
#endif

namespace {

/* The type that arithmetic on an element is done in. */
template <class Element> struct Real { using type = float; };
template <> struct Real<double> { using type = double; };

template <class Element, int Width> struct alignas(sizeof(Element) * Width) Packet {
    Element at[Width];
};

/* One chunk of one tensor, as one thread sees it. */
template <class Target> struct Chunk {
    static constexpr int width = BF_PACKET_BYTES / sizeof(Target);
    static constexpr int length = BF_CHUNK_BYTES / sizeof(Target);
    int tensor = 0;
    int64_t elements;
    int64_t start; /* below 0 for a tensor that begins inside a packet */

    __device__ Chunk(const bf_launch &launch, int64_t index) {
        for (int high = launch.tensors; high - tensor > 1;) {
            int middle = (tensor + high) / 2;
            if (launch.first_chunk[middle] <= index)
                tensor = middle;
            else
                high = middle;
        }
        elements = launch.elements[tensor];
        auto lead = (int64_t)((uintptr_t)launch.targets[tensor] % BF_PACKET_BYTES / sizeof(Target));
        start = (index - launch.first_chunk[tensor]) * length - lead;
    }

    /* Whether all of it lies in the tensor, in aligned packets. */
    template <class Element> __device__ bool is_regular(const Element *data) const {
        return start >= 0 && start + length <= elements &&
               (uintptr_t)(data + start) % (sizeof(Element) * width) == 0;
    }

    __device__ int64_t first_of(int packet) const {
        return start + (int64_t)(packet * BF_THREADS + (int)threadIdx.x) * width;
    }

    /* Elements outside the tensor read as 0. */
    template <bool Regular, class Element>
    __device__ Packet<Element, width> load(const Element *data, int packet) const {
        int64_t first = first_of(packet);
        Packet<Element, width> loaded = {};
        if constexpr (Regular) {
            loaded = *(const Packet<Element, width> *)(data + first);
        } else {
            UNROLL for (int i = 0; i < width; i++) {
                if (first + i >= 0 && first + i < elements) loaded.at[i] = data[first + i];
            }
        }
        return loaded;
    }

    template <bool Regular>
    __device__ void store(Target *data, int packet, const Packet<Target, width> &value) const {
        int64_t first = first_of(packet);
        if constexpr (Regular) {
#ifdef __CUDA_ARCH__
            /* A plain assignment would be split into one store for each element. */
            uint4 bits;
            memcpy(&bits, &value, sizeof bits);
            __stwb((uint4 *)(data + first), bits);
#else
            *(Packet<Target, width> *)(data + first) = value;
#endif
        } else {
            UNROLL for (int i = 0; i < width; i++) {
                if (first + i >= 0 && first + i < elements) data[first + i] = value.at[i];
            }
        }
    }
};

/* All loads come before the first store, so that they are in flight together. */
template <bf_operation Operation, bool Regular, class Target, class Source>
__device__ void write_chunk(const bf_launch &launch, const Chunk<Target> &chunk, Target *target,
                            const Source *source) {
    constexpr int width = Chunk<Target>::width;
    constexpr int in_flight = Regular ? BF_THREAD_PACKETS : 1;
    using real = typename Real<Target>::type;
    for (int done = 0; done < BF_THREAD_PACKETS; done += in_flight) {
        Packet<Target, width> sums[in_flight] = {};
        Packet<Source, width> terms[in_flight] = {};
        UNROLL for (int p = 0; p < in_flight; p++) {
            if (Operation == BF_ACCUMULATE)
                sums[p] = chunk.template load<Regular>(target, done + p);
            if (Operation != BF_ZERO) terms[p] = chunk.template load<Regular>(source, done + p);
        }
        UNROLL for (int p = 0; p < in_flight; p++) {
            if constexpr (Operation == BF_ACCUMULATE) {
                UNROLL for (int i = 0; i < width; i++) {
                    sums[p].at[i] = (Target)((real)launch.keep * (real)sums[p].at[i] +
                                             (real)launch.scale * (real)terms[p].at[i]);
                }
                chunk.template store<Regular>(target, done + p, sums[p]);
            } else {
                chunk.template store<Regular>(target, done + p, terms[p]);
            }
        }
    }
}

template <bf_operation Operation, class Target, class Source = Target> KERNEL(write_tensors) {
    for (int64_t index = blockIdx.x; index < launch.first_chunk[launch.tensors];
         index += gridDim.x) {
        Chunk<Target> chunk(launch, index);
        auto *target = (Target *)launch.targets[chunk.tensor];
        auto *source = (const Source *)launch.sources[chunk.tensor];
        if (chunk.is_regular(target) && chunk.is_regular(source))
            write_chunk<Operation, true>(launch, chunk, target, source);
        else
            write_chunk<Operation, false>(launch, chunk, target, source);
    }
}

/* Squares are summed in float64, where no float32 overflows. Infinity or NaN times 0 is NaN. */
template <bf_operation Operation, bool Regular, class Element>
__device__ double sum_chunk(const Chunk<Element> &chunk, const Element *data) {
    using real = typename Real<Element>::type;
    double squares = 0;
    real zeros = 0;
    UNROLL for (int p = 0; p < BF_THREAD_PACKETS; p++) {
        auto packet = chunk.template load<Regular>(data, p);
        UNROLL for (int i = 0; i < Chunk<Element>::width; i++) {
            auto value = (real)packet.at[i];
            squares += (double)value * value;
            zeros += value * 0;
        }
    }
    return Operation == BF_SUM_SQUARES ? squares : zeros;
}

template <bf_operation Operation, class Element> KERNEL(sum_tensors) {
    double sum = 0;
    for (int64_t index = blockIdx.x; index < launch.first_chunk[launch.tensors];
         index += gridDim.x) {
        Chunk<Element> chunk(launch, index);
        auto *data = (const Element *)launch.targets[chunk.tensor];
        sum += chunk.is_regular(data) ? sum_chunk<Operation, true>(chunk, data)
                                      : sum_chunk<Operation, false>(chunk, data);
    }
    launch.partial_sums[blockIdx.x * BF_THREADS + threadIdx.x] += sum;
}

KERNEL(fold) {
    unsigned own = blockIdx.x * BF_THREADS + threadIdx.x;
    double sum = 0;
    for (unsigned i = own; i < BF_PARTIAL_SUMS; i += BF_FOLDED_SUMS) sum += launch.partial_sums[i];
    launch.folded_sums[own] = sum;
}

} // namespace

/* Zeroing and copying go by width alone, so that they keep every bit of a NaN. */
#define MOVES(type, bits)                                                                          \
    {BF_ZERO, type, type, (const void *)write_tensors<BF_ZERO, bits>}, {                           \
        BF_COPY, type, type, (const void *)write_tensors<BF_COPY, bits>                            \
    }

#define ARITHMETIC(type, element)                                                                  \
    {BF_ACCUMULATE, type, type, (const void *)write_tensors<BF_ACCUMULATE, element>},              \
        {BF_SUM_SQUARES, type, type, (const void *)sum_tensors<BF_SUM_SQUARES, element>}, {        \
        BF_SUM_NOT_FINITE, type, type, (const void *)sum_tensors<BF_SUM_NOT_FINITE, element>       \
    }

#define WIDENING(type, element)                                                                    \
    { BF_ACCUMULATE, BF_FLOAT32, type, (const void *)write_tensors<BF_ACCUMULATE, float, element> }

const bf_kernel *bf_kernel_at(size_t index) {
    static const bf_kernel kernels[] = {
        MOVES(BF_BYTES, uint8_t),
        MOVES(BF_FLOAT16, uint16_t),
        MOVES(BF_BFLOAT16, uint16_t),
        MOVES(BF_FLOAT32, uint32_t),
        MOVES(BF_FLOAT64, uint64_t),
        ARITHMETIC(BF_FLOAT16, __half),
        ARITHMETIC(BF_BFLOAT16, __nv_bfloat16),
        ARITHMETIC(BF_FLOAT32, float),
        ARITHMETIC(BF_FLOAT64, double),
        WIDENING(BF_FLOAT16, __half),
        WIDENING(BF_BFLOAT16, __nv_bfloat16),
        {BF_FOLD, BF_FLOAT64, BF_FLOAT64, (const void *)fold},
    };
    return index < sizeof kernels / sizeof kernels[0] ? &kernels[index] : nullptr;
}
