/* Gathers the options from the policy, the code and the environment. */
#ifndef BF_HOST_SETTINGS_H
#define BF_HOST_SETTINGS_H

#include "policy/policy.h"
#include "record/log.h"

/* `log` reads `options`, and must outlive the policy, which the caller owns and may be NULL. */
bf_status bf_settings_load(const bf_config *config, bf_options *options, bf_log *log,
                           bf_script_source *source, bf_policy **policy, bf_error *error);

/* Loads the policy again, into a copy of the options. What it no longer sets goes back. */
bf_status bf_settings_reload(bf_options *options, bf_log *log, bf_script_source *source,
                             bf_policy **policy, bf_error *error);

/* Warns of options that are drastic or have no effect, unless they were so in `previous`. That is
 * NULL for a policy that is new. */
void bf_settings_warn(const bf_log *log, const bf_options *previous, const bf_script_source *source,
                      const bf_policy *policy);

/* Sets one option from code, after loading. */
bf_status bf_settings_change(bf_options *options, const char *name, const char *value,
                             bf_error *error);

/* Checks the option `remedies` against the offers. A message names where it was set. */
bf_status bf_settings_allow_remedies(const bf_options *options, bf_offers *offers, bf_error *error);

#endif
