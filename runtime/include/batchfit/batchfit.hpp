// batchfit for C++17: owners for the C handles, steps that take lambdas, and exceptions that turn
// into faults. It needs only the C library. This header includes the others.
#ifndef BATCHFIT_BATCHFIT_HPP
#define BATCHFIT_BATCHFIT_HPP

#include <batchfit/batchfit.h>
#include <batchfit/cpp/config.hpp>
#include <batchfit/cpp/error.hpp>
#include <batchfit/cpp/job.hpp>
#include <batchfit/cpp/pool.hpp>
#include <batchfit/cpp/tuner.hpp>

#endif
