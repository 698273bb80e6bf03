#include "reload.h"

#include "settings.h"

/* Each rank reloads when its own clock says so, and in lockstep all must check slices or none. */
static bf_status refuse_what_ranks_share(const bf_host *host, const bf_options *options,
                                         bf_error *error) {
    if (host->ranks.count <= 1 || options->exact == host->options.exact) return BF_OK;
    return BF_FAIL(error, BF_POLICY_ERROR,
                   "policy '%.200s': with several ranks, exact cannot change during a run",
                   options->policy);
}

static bf_status replace_policy(bf_host *host, bf_error *error) {
    bf_options previous = host->options;
    bf_options options = previous;
    bf_policy *policy = NULL;
    bf_status status =
        bf_settings_reload(&options, &host->log, &host->watch.source, &policy, error);
    if (status == BF_OK) status = refuse_what_ranks_share(host, &options, error);
    if (status == BF_OK) {
        host->options = options;
        status = bf_host_apply_options(host, &previous, error);
    }
    bf_policy_destroy(status == BF_OK ? host->policy : policy);
    if (status != BF_OK) return status;
    host->policy = policy;
    bf_policy_advise(policy, &host->machine, &host->clock);
    host->watch.loaded_hash = host->watch.seen_hash = host->watch.source.hash;
    bf_log_write(&host->log, BF_LOG_INFO, "reloaded policy '%.200s'", options.policy);
    if (isfinite(previous.reload_seconds) && !isfinite(options.reload_seconds))
        bf_log_write(&host->log, BF_LOG_WARNING,
                     "the policy no longer sets reload_seconds, so later changes are not noticed");
    bf_settings_warn(&host->log, NULL, &host->watch.source, policy);
    return BF_OK;
}

bf_status bf_reload_now(bf_host *host, bf_error *error) {
    if (host->watch.source.path[0]) return replace_policy(host, error);
    return BF_FAIL(error, BF_POLICY_ERROR,
                   "policy '%.200s' is shipped or comes from a pipe, so there is no file to reload",
                   host->options.policy);
}

/* While an editor saves it, a file may be missing or empty. That counts only if it lasts. */
static bool has_changed(bf_watch *watch) {
    uint64_t hash = bf_script_hash_file(watch->source.path);
    if (hash != 0) watch->empty_looks = 0;
    if (hash == watch->seen_hash || (hash == 0 && ++watch->empty_looks < 2)) return false;
    watch->seen_hash = hash;
    return hash != watch->loaded_hash;
}

bool bf_reload_if_changed(bf_host *host) {
    double now = bf_clock_now(&host->clock);
    if (now - host->watch.looked_at < host->options.reload_seconds) return false;
    host->watch.looked_at = now;
    if (!has_changed(&host->watch)) return false;
    bf_error error = BF_ERROR_INIT;
    if (replace_policy(host, &error) == BF_OK) return true;
    bf_log_write(&host->log, BF_LOG_WARNING, "cannot reload: %s; the old policy stays",
                 error.message);
    return false;
}
