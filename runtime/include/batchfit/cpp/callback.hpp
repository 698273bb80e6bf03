// A callback returns nothing, or a bf_status. A std::function<void()> would take the second kind
// too, and drop its failures.
#ifndef BATCHFIT_CPP_CALLBACK_HPP
#define BATCHFIT_CPP_CALLBACK_HPP

#include <functional>
#include <type_traits>
#include <utility>

#include <batchfit/status.h>

namespace batchfit {

namespace detail {

template <class Function, class... Arguments>
bf_status status_of(Function &function, const Arguments &...arguments) {
    using Returned = decltype(function(arguments...));
    static_assert(std::is_void_v<Returned> || std::is_same_v<Returned, bf_status>,
                  "a callback must return void or bf_status, so that no failure goes unseen");
    if constexpr (std::is_void_v<Returned>) {
        function(arguments...);
        return BF_OK;
    } else {
        return function(arguments...);
    }
}

} // namespace detail

// Holds either kind. Calling an empty one does nothing.
template <class... Arguments> class Callback {
  public:
    Callback() = default;

    template <class Function,
              class = std::enable_if_t<std::is_invocable_v<Function &, const Arguments &...>>>
    Callback(Function function)
        : function_([held = std::move(function)](const Arguments &...arguments) mutable {
              return detail::status_of(held, arguments...);
          }) {}

    explicit operator bool() const noexcept {
        return static_cast<bool>(function_);
    }

    bf_status operator()(const Arguments &...arguments) const {
        return function_ ? function_(arguments...) : BF_OK;
    }

  private:
    std::function<bf_status(const Arguments &...)> function_;
};

} // namespace batchfit

#endif
