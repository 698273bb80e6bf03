// Owners for a pool and its blocks. See pool.h for the rules on threads.
#ifndef BATCHFIT_CPP_POOL_HPP
#define BATCHFIT_CPP_POOL_HPP

#include <memory>

#include <batchfit/cpp/error.hpp>
#include <batchfit/pool.h>

namespace batchfit {

// Uninitialised memory that goes back to its pool when this is destroyed, and only then. If a
// rollback released it too, the destructor could release a block that has a new owner.
class Block {
  public:
    Block() = default;

    template <class Element = void> Element *data() const noexcept {
        return static_cast<Element *>(data_.get());
    }

  private:
    friend class Pool;

    struct Release {
        std::shared_ptr<bf_pool> pool;

        void operator()(void *block) const noexcept {
            bf_pool_release(pool.get(), block);
        }
    };

    Block(const std::shared_ptr<bf_pool> &pool, void *block) : data_(block, Release{pool}) {
        if (block) bf_pool_keep(pool.get(), block);
    }

    std::unique_ptr<void, Release> data_;
};

// The C pool lasts until this, its blocks and its tuners are all gone, in any order.
class Pool {
  public:
    // A null back end means host memory.
    explicit Pool(size_t limit_bytes = BF_NO_LIMIT, const bf_backend *backend = nullptr) {
        bf_pool *created = nullptr;
        detail::check(bf_pool_create, backend, &created);
        pool_.reset(created, bf_pool_destroy);
        set_limit(limit_bytes);
    }

    Pool(Pool &&) noexcept = default;
    Pool &operator=(Pool &&) noexcept = default;

    // Throws an Error, which in a step is a fault if its status is BF_OUT_OF_MEMORY.
    [[nodiscard]] Block take(size_t bytes) {
        void *block = nullptr;
        const bf_status status = bf_pool_take(get(), bytes, &block);
        if (status == BF_OK) return Block(pool_, block);
        char message[BF_MESSAGE_BYTES];
        std::snprintf(message, sizeof message, "the pool cannot give %llu bytes: %s",
                      static_cast<unsigned long long>(bytes), bf_status_text(status));
        throw Error(status, message);
    }

    void set_limit(size_t limit_bytes) {
        bf_pool_set_limit(get(), limit_bytes);
    }

    size_t trim() {
        return bf_pool_trim(get());
    }

    bf_pool_stats stats() const {
        bf_pool_stats counted = BF_POOL_STATS_INIT;
        bf_pool_get_stats(get(), &counted);
        return counted;
    }

    // For the other calls of pool.h.
    bf_pool *get() const {
        return share().get();
    }

  private:
    friend class Tuner;

    const std::shared_ptr<bf_pool> &share() const {
        if (!pool_) throw Error(BF_INVALID_ARGUMENT, "the pool has been moved from");
        return pool_;
    }

    std::shared_ptr<bf_pool> pool_;
};

} // namespace batchfit

#endif
