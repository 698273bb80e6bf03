/* batchfit: training steps that survive running out of memory. This header includes the others. */
#ifndef BATCHFIT_BATCHFIT_H
#define BATCHFIT_BATCHFIT_H

#include <batchfit/backend.h>
#include <batchfit/kernels.h>
#include <batchfit/options.h>
#include <batchfit/pool.h>
#include <batchfit/ranks.h>
#include <batchfit/remedy.h>
#include <batchfit/status.h>
#include <batchfit/step.h>
#include <batchfit/tuner.h>

#endif
