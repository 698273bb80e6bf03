/* Data-parallel linear regression under MPI. The last rank has little memory, and slices its
 * batches while the others run theirs whole. Run it with: mpirun -n 2 mpi_regression */
#include <math.h>
#include <stdio.h>

#include <batchfit/batchfit.h>
#include <mpi.h>

enum { STEPS = 100, BYTES_PER_SAMPLE = 1000 };

typedef struct {
    bf_pool *pool;
    int rank;
    double weights[2], gradient[2];
} model;

/* Batches are uneven, and each rank sees another stretch of the line y = 3x + 1. */
static int64_t batch_of(int rank) {
    return 200 + 56 * (rank % 2);
}

static void add_gradient(model *net, int rank, int64_t sample, double share) {
    double x = (double)sample / 256 - (rank % 2);
    double miss = net->weights[0] * x + net->weights[1] - (3 * x + 1);
    net->gradient[0] += share * miss * x;
    net->gradient[1] += share * miss;
}

/* slice->weight is the slice's share of all ranks' samples, so gradients only need summing. */
static bf_status run_slice(void *user, const bf_slice *slice) {
    model *net = user;
    void *activations;
    bf_status status =
        bf_pool_take(net->pool, (size_t)slice->count * BYTES_PER_SAMPLE, &activations);
    if (status != BF_OK) return status;
    for (int64_t i = slice->first; i < slice->first + slice->count; i++)
        add_gradient(net, net->rank, i, slice->weight / (double)slice->count);
    return bf_pool_release(net->pool, activations);
}

static bf_status update(void *user) {
    model *net = user;
    for (int i = 0; i < 2; i++) net->weights[i] -= 0.5 * net->gradient[i];
    return BF_OK;
}

static bf_status gather(void *user, const void *own, void *all, size_t bytes) {
    int code = MPI_Allgather(own, (int)bytes, MPI_BYTE, all, (int)bytes, MPI_BYTE, MPI_COMM_WORLD);
    return code == MPI_SUCCESS ? BF_OK : BF_FAILED;
}

static bf_status sum(void *user, const bf_tensor *gradients, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (MPI_Allreduce(MPI_IN_PLACE, gradients[i].data, (int)gradients[i].elements, MPI_DOUBLE,
                          MPI_SUM, MPI_COMM_WORLD) != MPI_SUCCESS)
            return BF_FAILED;
    return BF_OK;
}

static bool train(model *net, const bf_ranks *ranks, bf_result *result) {
    bf_config config = BF_CONFIG_INIT;
    bf_error error = BF_ERROR_INIT;
    bf_tuner *tuner;
    config.pool = net->pool;
    config.ranks = ranks;
    bf_tensor gradient = {net->gradient, 2, BF_FLOAT64};
    if (bf_tuner_create(&config, &tuner, &error) != BF_OK ||
        bf_tuner_register(tuner, BF_GRADIENT, gradient, &error) != BF_OK) {
        fprintf(stderr, "%s\n", error.message);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    bf_job job = BF_JOB_INIT;
    job.coupling = BF_SAMPLES_INDEPENDENT;
    job.samples = batch_of(ranks->rank);
    job.run_slice = run_slice;
    job.update = update;
    job.user = net;
    bf_status status = BF_OK;
    for (int step = 0; step < STEPS && status == BF_OK; step++)
        status = bf_step(tuner, &job, result);
    bf_tuner_destroy(tuner);
    return status == BF_OK;
}

/* The same training in one process, on the joined batches. */
static double distance_from_one_process(const model *net, int ranks) {
    model plain = {0};
    int64_t samples = 0;
    for (int rank = 0; rank < ranks; rank++) samples += batch_of(rank);
    for (int step = 0; step < STEPS; step++) {
        plain.gradient[0] = plain.gradient[1] = 0;
        for (int rank = 0; rank < ranks; rank++)
            for (int64_t i = 0; i < batch_of(rank); i++)
                add_gradient(&plain, rank, i, 1 / (double)samples);
        update(&plain);
    }
    return hypot(plain.weights[0] - net->weights[0], plain.weights[1] - net->weights[1]);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    bf_ranks ranks = BF_RANKS_INIT;
    MPI_Comm_rank(MPI_COMM_WORLD, &ranks.rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks.count);
    ranks.gather = gather;
    ranks.sum = sum;

    model net = {.rank = ranks.rank};
    if (bf_pool_create(NULL, &net.pool, NULL) != BF_OK) MPI_Abort(MPI_COMM_WORLD, 1);
    if (ranks.rank == ranks.count - 1) bf_pool_set_limit(net.pool, 100 * BYTES_PER_SAMPLE);
    bf_result result = BF_RESULT_INIT;
    bool has_trained = train(&net, &ranks, &result);
    double distance = distance_from_one_process(&net, ranks.count);
    if (has_trained)
        printf("rank %d: y = %.3fx + %.3f in %d slices, %.0e from one process\n", ranks.rank,
               net.weights[0], net.weights[1], (int)result.slices, distance);
    else
        fprintf(stderr, "rank %d: %s\n", ranks.rank, result.message);
    bf_pool_destroy(net.pool);
    MPI_Finalize();
    return has_trained && distance < 1e-12 ? 0 : 1;
}
