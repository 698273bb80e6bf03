/* The network on cuDNN and cuBLAS. The loss and the dropout mask are made on the host, by the code
 * that the CPU's network uses. */
#include <stdio.h>
#include <stdlib.h>

#include <batchfit/cudnn.h>

#include "blocks.h"

#define CUDA(call) TRY(bf_cuda_status(call))
#define CUDNN(call) TRY(bf_cudnn_status(call))
#define CUBLAS(call) TRY(bf_cublas_status(call))

static const float ONE = 1, ZERO = 0;

typedef struct {
    bf_convolution convolution;
    cudnnTensorDescriptor_t channels, pooled;
} block_layout;

/* What a block's forward pass leaves for its backward pass. Pooling comes before ReLU here, which
 * gives the same result on a quarter of the values. */
typedef struct {
    float *convolved, *normalised, *pooled;
    moments *saved;
} activations;

typedef struct {
    network net;
    bf_cuda *cuda;
    bf_governor *governor;
    cudnnHandle_t cudnn;
    cublasHandle_t cublas;
    cudnnActivationDescriptor_t relu;
    cudnnPoolingDescriptor_t pooling;
    block_layout layouts[BLOCKS];
    activations held[BLOCKS];
    float *staging; /* on the host, with room for the pixels of `staged_samples` */
    int64_t staged_samples;
} gpu_network;

_Static_assert((int)FEATURES <= (int)INPUT_PIXELS, "the dropout mask is staged too");

static bf_status set_shape(cudnnTensorDescriptor_t tensor, shape to) {
    return bf_cudnn_status(cudnnSetTensor4dDescriptor(tensor, CUDNN_TENSOR_NHWC, CUDNN_DATA_FLOAT,
                                                      (int)to.count, (int)to.channels, (int)to.side,
                                                      (int)to.side));
}

static bf_status batch_norm(gpu_network *gpu, const pass *run, int b, purpose why) {
    network *net = &gpu->net;
    const block_layout *layout = &gpu->layouts[b];
    cudnnTensorDescriptor_t full = layout->convolution.output;
    activations *own = &gpu->held[b];
    const affine *by = &net->state->weights.affines[b];
    moments *running = &net->state->running[b];
    if (why == EVALUATING)
        return bf_cudnn_status(cudnnBatchNormalizationForwardInference(
            gpu->cudnn, CUDNN_BATCHNORM_SPATIAL, &ONE, &ZERO, full, own->convolved, full,
            own->normalised, layout->channels, by->scale, by->shift, running->mean,
            running->variance, EPSILON));
    TAKE(own->saved, 1);
    /* cuDNN keeps no running statistics if both are NULL. */
    return bf_cudnn_status(cudnnBatchNormalizationForwardTraining(
        gpu->cudnn, CUDNN_BATCHNORM_SPATIAL, &ONE, &ZERO, full, own->convolved, full,
        own->normalised, layout->channels, by->scale, by->shift, running_rate(run->slice),
        why == TRAINING ? running->mean : NULL, why == TRAINING ? running->variance : NULL, EPSILON,
        own->saved->mean, own->saved->variance));
}

static bf_status block_forward(network *net, const pass *run, int b, purpose why, float *output) {
    gpu_network *gpu = (gpu_network *)net;
    const block_layout *layout = &gpu->layouts[b];
    cudnnTensorDescriptor_t full = layout->convolution.output;
    shape convolved = block_output(b, run->count);
    TRY(set_shape(layout->convolution.input, block_input(b, run->count)));
    TRY(set_shape(full, convolved));
    TRY(set_shape(layout->pooled, (shape){run->count, convolved.side / 2, convolved.channels}));

    activations *own = &gpu->held[b];
    *own = (activations){.saved = NULL};
    TAKE(own->convolved, shape_elements(convolved));
    TRY(bf_governor_forward(gpu->governor, &layout->convolution, 1, run->values[b],
                            net->state->weights.filters[b], 0, own->convolved));
    TAKE(own->normalised, shape_elements(convolved));
    TRY(batch_norm(gpu, run, b, why));
    TAKE(own->pooled, shape_elements(convolved) / 4);
    CUDNN(cudnnPoolingForward(gpu->cudnn, gpu->pooling, &ONE, full, own->normalised, &ZERO,
                              layout->pooled, own->pooled));
    return bf_cudnn_status(cudnnActivationForward(gpu->cudnn, gpu->relu, &ONE, layout->pooled,
                                                  own->pooled, &ZERO, layout->pooled, output));
}

/* Each gradient goes where a value lay that is no longer needed. */
static bf_status block_backward(network *net, const pass *run, int b) {
    gpu_network *gpu = (gpu_network *)net;
    const block_layout *layout = &gpu->layouts[b];
    cudnnTensorDescriptor_t full = layout->convolution.output;
    const activations *own = &gpu->held[b];
    float *d_output = run->values[b + 1];
    /* ReLU's output is positive just where its input is, so the input stands for both. */
    CUDNN(cudnnActivationBackward(gpu->cudnn, gpu->relu, &ONE, layout->pooled, own->pooled,
                                  layout->pooled, d_output, layout->pooled, own->pooled, &ZERO,
                                  layout->pooled, d_output));
    float *d_normalised;
    TAKE(d_normalised, shape_elements(block_output(b, run->count)));
    CUDNN(cudnnPoolingBackward(gpu->cudnn, gpu->pooling, &ONE, layout->pooled, own->pooled,
                               layout->pooled, d_output, full, own->normalised, &ZERO, full,
                               d_normalised));

    parameters *gradient = &net->state->slice_gradient;
    float *d_convolved = own->normalised;
    CUDNN(cudnnBatchNormalizationBackward(
        gpu->cudnn, CUDNN_BATCHNORM_SPATIAL, &ONE, &ZERO, &ONE, &ZERO, full, own->convolved, full,
        d_normalised, full, d_convolved, layout->channels, net->state->weights.affines[b].scale,
        gradient->affines[b].scale, gradient->affines[b].shift, EPSILON, own->saved->mean,
        own->saved->variance));
    bf_pool_release(net->pool, d_normalised);

    TRY(bf_governor_backward_filter(gpu->governor, &layout->convolution, 1, run->values[b],
                                    d_convolved, 0, gradient->filters[b]));
    if (b == 0) return BF_OK;
    return bf_governor_backward_data(gpu->governor, &layout->convolution, 1,
                                     net->state->weights.filters[b], d_convolved, 0,
                                     run->values[b]);
}

static void block_drop(network *net, int b) {
    const activations *own = &((gpu_network *)net)->held[b];
    void *blocks[] = {own->convolved, own->normalised, own->pooled, own->saved};
    for (size_t i = 0; i < sizeof blocks / sizeof blocks[0]; i++)
        bf_pool_release(net->pool, blocks[i]);
}

static const block_functions GPU_BLOCKS = {block_forward, block_backward, block_drop};

static bf_status upload(gpu_network *gpu, float *target, int64_t count) {
    return bf_cuda_status(
        cudaMemcpy(target, gpu->staging, (size_t)count * sizeof(float), cudaMemcpyHostToDevice));
}

/* A product with a diagonal matrix multiplies element by element. */
static bf_status apply_dropout(gpu_network *gpu, const pass *run) {
    int length = (int)run->count * FEATURES;
    float *features = run->values[BLOCKS];
    return bf_cublas_status(cublasSdgmm(gpu->cublas, CUBLAS_SIDE_LEFT, length, 1, features, length,
                                        run->dropout, 1, features, length));
}

/* Leaves the logits in the staging area too. cuBLAS sees each matrix transposed. */
static bf_status forward(gpu_network *gpu, const sample *samples, pass *run) {
    network *net = &gpu->net;
    int64_t count = run->count;
    if (shape_elements(block_output(0, count)) > INT32_MAX) return BF_TOO_LARGE;
    if (count > gpu->staged_samples) {
        float *grown = realloc(gpu->staging, (size_t)count * INPUT_PIXELS * sizeof(float));
        if (!grown) return BF_OUT_OF_MEMORY;
        gpu->staging = grown;
        gpu->staged_samples = count;
    }
    TAKE(run->values[0], count * INPUT_PIXELS);
    load_pixels(samples, count, gpu->staging);
    TRY(upload(gpu, run->values[0], count * INPUT_PIXELS));
    TRY(blocks_forward(net, run));
    if (run->slice) {
        TAKE(run->dropout, count * FEATURES);
        draw_dropout(net, count * FEATURES, gpu->staging);
        TRY(upload(gpu, run->dropout, count * FEATURES));
        TRY(apply_dropout(gpu, run));
    }
    TAKE(run->logits, count * CLASSES);
    CUBLAS(cublasSgemm(gpu->cublas, CUBLAS_OP_T, CUBLAS_OP_N, CLASSES, (int)count, FEATURES, &ONE,
                       net->state->weights.classifier, FEATURES, run->values[BLOCKS], FEATURES,
                       &ZERO, run->logits, CLASSES));
    return bf_cuda_status(cudaMemcpy(gpu->staging, run->logits,
                                     (size_t)count * CLASSES * sizeof(float),
                                     cudaMemcpyDeviceToHost));
}

static bf_status backward(network *net, const sample *batch, const bf_slice *slice, double *loss) {
    gpu_network *gpu = (gpu_network *)net;
    int count = (int)slice->count;
    pass run = {.blocks = &GPU_BLOCKS, .count = count, .slice = slice};
    TRY(forward(gpu, batch + slice->first, &run));
    *loss = cross_entropy(gpu->staging, batch + slice->first, count);
    TRY(upload(gpu, run.logits, count * CLASSES));

    CUBLAS(cublasSgemm(gpu->cublas, CUBLAS_OP_N, CUBLAS_OP_T, FEATURES, CLASSES, count, &ONE,
                       run.values[BLOCKS], FEATURES, run.logits, CLASSES, &ZERO,
                       net->state->slice_gradient.classifier, FEATURES));
    CUBLAS(cublasSgemm(gpu->cublas, CUBLAS_OP_N, CUBLAS_OP_N, FEATURES, count, CLASSES, &ONE,
                       net->state->weights.classifier, FEATURES, run.logits, CLASSES, &ZERO,
                       run.values[BLOCKS], FEATURES));
    TRY(apply_dropout(gpu, &run));
    bf_pool_release(net->pool, run.dropout);
    bf_pool_release(net->pool, run.logits);
    return blocks_backward(net, &run);
}

static bf_status count_correct(network *net, const sample *samples, int64_t count,
                               int64_t *correct) {
    gpu_network *gpu = (gpu_network *)net;
    pass run = {.blocks = &GPU_BLOCKS, .count = count};
    TRY(forward(gpu, samples, &run));
    *correct = count_best_guesses(gpu->staging, samples, count);
    bf_pool_release(net->pool, run.values[BLOCKS]);
    return bf_pool_release(net->pool, run.logits);
}

static bf_status create_layout(block_layout *layout, int b) {
    bf_convolution *of = &layout->convolution;
    int channels = (int)block_output(b, 1).channels;
    CUDNN(cudnnCreateTensorDescriptor(&of->input));
    CUDNN(cudnnCreateTensorDescriptor(&of->output));
    CUDNN(cudnnCreateTensorDescriptor(&layout->pooled));
    CUDNN(cudnnCreateTensorDescriptor(&layout->channels));
    CUDNN(cudnnCreateFilterDescriptor(&of->filter));
    CUDNN(cudnnCreateConvolutionDescriptor(&of->convolution));
    CUDNN(cudnnSetTensor4dDescriptor(layout->channels, CUDNN_TENSOR_NCHW, CUDNN_DATA_FLOAT, 1,
                                     channels, 1, 1));
    CUDNN(cudnnSetFilter4dDescriptor(of->filter, CUDNN_DATA_FLOAT, CUDNN_TENSOR_NHWC, channels,
                                     (int)block_input(b, 1).channels, 3, 3));
    CUDNN(cudnnSetConvolution2dDescriptor(of->convolution, 1, 1, 1, 1, 1, 1,
                                          CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT));
    /* Full float32, as on the CPU, instead of TF32. */
    return bf_cudnn_status(cudnnSetConvolutionMathType(of->convolution, CUDNN_FMA_MATH));
}

/* Handles are made first, while there is still memory for them. */
static bf_status create_handles(gpu_network *gpu) {
    struct cudaDeviceProp properties;
    CUDA(cudaGetDeviceProperties(&properties, 0));
    snprintf(gpu->net.device, sizeof gpu->net.device, "the GPU (%s)", properties.name);
    CUDNN(cudnnCreate(&gpu->cudnn));
    CUBLAS(cublasCreate(&gpu->cublas));
    CUDNN(cudnnCreateActivationDescriptor(&gpu->relu));
    CUDNN(cudnnSetActivationDescriptor(gpu->relu, CUDNN_ACTIVATION_RELU, CUDNN_PROPAGATE_NAN, 0));
    CUDNN(cudnnCreatePoolingDescriptor(&gpu->pooling));
    CUDNN(cudnnSetPooling2dDescriptor(gpu->pooling, CUDNN_POOLING_MAX_DETERMINISTIC,
                                      CUDNN_PROPAGATE_NAN, 2, 2, 0, 0, 2, 2));
    for (int b = 0; b < BLOCKS; b++) TRY(create_layout(&gpu->layouts[b], b));
    return BF_OK;
}

static bf_status set_up(gpu_network *gpu, bf_error *error) {
    TRY(bf_cuda_create(NULL, &gpu->cuda, error));
    bf_status status = create_handles(gpu);
    if (status != BF_OK) {
        snprintf(error->message, sizeof error->message, "cannot start cuDNN and cuBLAS: %s",
                 bf_status_text(status));
        return status;
    }
    TRY(network_init(&gpu->net, bf_cuda_backend(gpu->cuda), error));
    bf_governor_config config = BF_GOVERNOR_CONFIG_INIT;
    config.handle = gpu->cudnn;
    config.pool = gpu->net.pool;
    config.deterministic = true;
    TRY(bf_governor_create(&config, &gpu->governor, error));
    return bf_governor_make_remedy(gpu->governor, &gpu->net.remedies[SMALL_WORKSPACE], error);
}

static void destroy(network *net) {
    gpu_network *gpu = (gpu_network *)net;
    for (block_layout *layout = gpu->layouts; layout < gpu->layouts + BLOCKS; layout++) {
        bf_convolution *of = &layout->convolution;
        cudnnTensorDescriptor_t tensors[] = {of->input, of->output, layout->pooled,
                                             layout->channels};
        for (int i = 0; i < 4; i++)
            if (tensors[i]) cudnnDestroyTensorDescriptor(tensors[i]);
        if (of->filter) cudnnDestroyFilterDescriptor(of->filter);
        if (of->convolution) cudnnDestroyConvolutionDescriptor(of->convolution);
    }
    if (gpu->relu) cudnnDestroyActivationDescriptor(gpu->relu);
    if (gpu->pooling) cudnnDestroyPoolingDescriptor(gpu->pooling);
    if (gpu->cublas) cublasDestroy(gpu->cublas);
    if (gpu->cudnn) cudnnDestroy(gpu->cudnn);
    bf_governor_destroy(gpu->governor);
    bf_pool_destroy(net->pool);
    bf_cuda_destroy(gpu->cuda);
    free(gpu->staging);
    free(gpu);
}

bf_status gpu_network_create(network **created, bf_error *error) {
    *created = NULL;
    gpu_network *gpu = calloc(1, sizeof *gpu);
    if (!gpu) return BF_OUT_OF_MEMORY;
    gpu->net = (network){.remedies[RECOMPUTE] = recompute_remedy(),
                         .remedies[SMALL_WORKSPACE] = BF_REMEDY_INIT,
                         .backward = backward,
                         .count_correct = count_correct,
                         .destroy = destroy};
    bf_status status = set_up(gpu, error);
    if (status == BF_OK)
        *created = &gpu->net;
    else
        destroy(&gpu->net);
    return status;
}
