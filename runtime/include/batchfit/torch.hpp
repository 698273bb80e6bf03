// batchfit for LibTorch. This header includes the others.
//
// The namespace is batchfit::libtorch, so that `torch::` keeps its meaning everywhere.
#ifndef BATCHFIT_TORCH_HPP
#define BATCHFIT_TORCH_HPP

#include <batchfit/batchfit.hpp>
#include <batchfit/torch/tuner.hpp>

#endif
