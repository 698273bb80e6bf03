#include "settings.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "system/system.h"

static const char PREFIX[] = "BATCHFIT_";

/* A variable this near to an option's name is taken for a slip. Others may be the user's own. */
enum { MAX_SLIP_EDITS = 2 };

typedef struct {
    char name[72];
    const char *value;
} setting;

static bool split(const char *text, setting *parts) {
    const char *equals = strchr(text, '=');
    if (!equals) return false;
    snprintf(parts->name, sizeof parts->name, "%.*s", (int)bf_min(equals - text, 64), text);
    parts->value = equals + 1;
    return true;
}

/* An empty variable counts as unset. */
static bool split_variable(const char *variable, setting *parts) {
    return split(variable + strlen(PREFIX), parts) && parts->value[0] != '\0';
}

static bf_status read_code(const bf_config *config, bf_options *options, bf_error *error) {
    bf_status status = BF_OK;
    if (config->policy)
        status =
            bf_options_set(options, "policy", bf_text_value(config->policy), BF_FROM_CODE, error);
    for (const char *const *text = config->options; status == BF_OK && text && *text; text++) {
        setting parts;
        if (!split(*text, &parts))
            return BF_FAIL(error, BF_INVALID_ARGUMENT, "write the option '%.64s' as name=value",
                           *text);
        status =
            bf_options_set(options, parts.name, bf_text_value(parts.value), BF_FROM_CODE, error);
    }
    return status;
}

static bf_status read_environment(bf_options *options, bf_error *error) {
    char variable[BF_VARIABLE_BYTES];
    for (size_t i = 0; bf_system_variable(PREFIX, i, variable); i++) {
        setting parts;
        if (!split_variable(variable, &parts)) continue;
        if (bf_option_nearest(parts.name).edits > MAX_SLIP_EDITS) continue;
        bf_error cause = BF_ERROR_INIT;
        bf_status status = bf_options_set(options, parts.name, bf_text_value(parts.value),
                                          BF_FROM_ENVIRONMENT, &cause);
        if (status != BF_OK)
            return BF_FAIL(error, status, "environment variable %s%s: %s", PREFIX, parts.name,
                           cause.message);
    }
    return BF_OK;
}

static void log_environment(const bf_log *log) {
    char variable[BF_VARIABLE_BYTES];
    for (size_t i = 0; bf_system_variable(PREFIX, i, variable); i++) {
        setting parts;
        if (!split_variable(variable, &parts)) continue;
        int option = bf_option_find(parts.name);
        if (option >= 0)
            bf_log_write(log, BF_LOG_INFO, "the environment overrides %s: %s",
                         bf_option_at((size_t)option)->name, variable);
        else
            bf_log_write(log, BF_LOG_WARNING, "ignoring %s%s: no such option; the nearest is '%s'",
                         PREFIX, parts.name, bf_option_nearest(parts.name).best);
    }
}

static bool has_deadline(const bf_options *options) {
    return options && (isfinite(options->deadline_seconds) || isfinite(options->deadline_time));
}

static bool reloads(const bf_options *options) {
    return options && isfinite(options->reload_seconds);
}

void bf_settings_warn(const bf_log *log, const bf_options *previous, const bf_script_source *source,
                      const bf_policy *policy) {
    const bf_options *options = log->options;
    if (options->drill > 0 && !(previous && previous->drill == options->drill))
        bf_log_write(log, BF_LOG_WARNING, "fire drill: %.3g%% of steps get a made-up fault",
                     options->drill * 100);
    if (has_deadline(options) && !has_deadline(previous) && !(policy && policy->names_deadline))
        bf_log_write(log, BF_LOG_WARNING,
                     "the deadline has no effect, as policy '%.200s' does not read "
                     "step.seconds_left; set policy=deadline",
                     options->policy);
    if (reloads(options) && !reloads(previous) && !source->path[0])
        bf_log_write(log, BF_LOG_WARNING,
                     "reload_seconds has no effect, as policy '%.200s' is shipped or comes from a "
                     "pipe; give the path of a file",
                     options->policy);
}

static void write_for_policy(void *log, bf_log_level level, const char *text) {
    bf_log_write(log, level, "policy: %s", text);
}

bf_status bf_settings_reload(bf_options *options, bf_log *log, bf_script_source *source,
                             bf_policy **policy, bf_error *error) {
    bf_options_forget(options, BF_FROM_POLICY);
    return bf_policy_load(options, source, (bf_policy_output){write_for_policy, log}, policy,
                          error);
}

bf_status bf_settings_load(const bf_config *config, bf_options *options, bf_log *log,
                           bf_script_source *source, bf_policy **policy, bf_error *error) {
    bf_options_init(options);
    bf_status status = read_code(config, options, error);
    if (status == BF_OK) status = read_environment(options, error);
    if (status == BF_OK) status = bf_settings_reload(options, log, source, policy, error);
    if (status != BF_OK) return status;
    log_environment(log);
    bf_settings_warn(log, NULL, source, *policy);
    return BF_OK;
}

bf_status bf_settings_change(bf_options *options, const char *name, const char *value,
                             bf_error *error) {
    if (!name || !value)
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "the option's name or value is NULL");
    if (bf_text_matches(name, "policy"))
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "the policy is fixed once a tuner is created");
    return bf_options_set(options, name, bf_text_value(value), BF_FROM_CODE, error);
}

bf_status bf_settings_allow_remedies(const bf_options *options, bf_offers *offers,
                                     bf_error *error) {
    bf_error cause = BF_ERROR_INIT;
    if (bf_offers_allow(offers, options->remedies, &cause) == BF_OK) return BF_OK;
    switch (options->sources[bf_option_find("remedies")]) {
    case BF_FROM_POLICY:
        return BF_FAIL(error, BF_POLICY_ERROR, "policy '%.200s': %s", options->policy,
                       cause.message);
    case BF_FROM_ENVIRONMENT:
        return BF_FAIL(error, BF_INVALID_ARGUMENT, "environment variable %sREMEDIES: %s", PREFIX,
                       cause.message);
    default: return BF_FAIL(error, BF_INVALID_ARGUMENT, "%s", cause.message);
    }
}
