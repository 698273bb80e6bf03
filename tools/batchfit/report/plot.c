#include "plot.h"

#include <math.h>

enum { MAX_BARS = 80, COLOURS = 8, LANE_GAP = 10, NARROWEST_BAND = 2 };

const char PLOT_STYLE[] =
    ":root{--paper:#fff;--ink:#1c2127;--faint:#5c6670;--rule:#e2e6ea;--grey:#a3acb5;--bad:#c62828;"
    "--c0:#1f6fd0;--c1:#e07000;--c2:#12906a;--c3:#a04fc4;--c4:#d6457f;--c5:#1a9fb8;--c6:#9a8400;"
    "--c7:#8a5a3c}\n"
    "@media(prefers-color-scheme:dark){:root{--paper:#14181d;--ink:#e4e8ec;--faint:#9aa5b0;"
    "--rule:#2c343d;--grey:#66717c;--bad:#ff7b72;--c0:#5aa2f5;--c1:#f5a04a;--c2:#45c79b;"
    "--c3:#c792ea;--c4:#f584b0;--c5:#55cfe6;--c6:#d6c64a;--c7:#c79a7a}}\n"
    "svg{overflow:visible}text{font:12px system-ui,sans-serif;fill:var(--faint)}\n"
    ".grid{stroke:var(--rule)}.frame{stroke:var(--faint)}\n"
    ".line,.loss{fill:none;stroke:currentColor;stroke-width:1.75;stroke-linecap:round;"
    "stroke-linejoin:round;vector-effect:non-scaling-stroke}.bar{fill:currentColor}\n"
    ".loss{stroke-width:7}.l0{color:var(--bad)}.l1{color:var(--ink)}\n"
    ".c0{color:var(--c0)}.c1{color:var(--c1)}.c2{color:var(--c2)}.c3{color:var(--c3)}"
    ".c4{color:var(--c4)}.c5{color:var(--c5)}.c6{color:var(--c6)}.c7{color:var(--c7)}\n"
    ".muted{color:var(--grey)}.line.muted{stroke-width:3.5}.d1{stroke-dasharray:6 4}"
    ".d2{stroke-dasharray:1 4}.d3{stroke-dasharray:8 4 1 4}.bar.d1,.bar.d2,.bar.d3{opacity:.5}\n";

static const chart *chart_of(const plot *drawn) {
    return &drawn->line->charts[drawn->name];
}

static bool is_filled(const plot *drawn) {
    return drawn->name == CHART_FAULTS || drawn->name == CHART_REMEDIES;
}

/* Past the last colour, they come again with dashes. */
static phrase class_of(const plot *drawn, int index) {
    const series *all = chart_of(drawn)->series;
    const char *shape = is_filled(drawn) ? "bar" : "line";
    if (all[index].is_muted) return phrase_of("%s muted", shape);
    int place = 0;
    for (int i = 0; i < index; i++) place += !all[i].is_muted;
    return phrase_of("%s c%d d%d", shape, place % COLOURS, place / COLOURS);
}

static void choose_bars(plot *drawn) {
    const timeline *line = drawn->line;
    int64_t first = timeline_bucket_at(line, line->first_time);
    int64_t last = timeline_bucket_at(line, line->last_time);
    int64_t per_bar = 1;
    while (last / per_bar - first / per_bar >= MAX_BARS) per_bar *= 2;
    drawn->buckets_per_bar = per_bar;
    drawn->first_bar = first / per_bar;
    drawn->bars = last / per_bar - first / per_bar + 1;
}

static double bar_seconds(const plot *drawn) {
    return (double)drawn->buckets_per_bar * drawn->line->bucket_seconds;
}

static double count_in_bar(const plot *drawn, const series *values, int64_t bar) {
    int64_t first = (drawn->first_bar + bar) * drawn->buckets_per_bar;
    int64_t count = 0;
    for (int64_t i = 0; i < drawn->buckets_per_bar; i++)
        count += series_bucket(values, drawn->line, first + i).count;
    return (double)count;
}

/* The series below `index`, where muted ones go on top so that the others share a base. */
static double stack_below(const plot *drawn, int index, int64_t bar) {
    const chart *faults = chart_of(drawn);
    bool on_top = index == faults->count || faults->series[index].is_muted;
    double height = 0;
    for (int i = 0; i < faults->count; i++)
        if (faults->series[i].is_muted ? index == faults->count : on_top || i < index)
            height += count_in_bar(drawn, &faults->series[i], bar);
    return height;
}

static axis axis_of_faults(const plot *drawn) {
    double tallest = 0;
    for (int64_t bar = 0; bar < drawn->bars; bar++)
        tallest = fmax(tallest, stack_below(drawn, chart_of(drawn)->count, bar));
    axis scale = axis_of_counts(tallest);
    scale.unit = phrase_of("per %s", phrase_duration(bar_seconds(drawn)).text);
    return scale;
}

static axis axis_of_lines(const plot *drawn) {
    const chart *lines = chart_of(drawn);
    double low = INFINITY;
    double high = 1;
    for (const series *values = lines->series; values < lines->series + lines->count; values++) {
        for (const bucket *each = values->buckets; each < values->buckets + BUCKETS; each++) {
            if (each->count == 0) continue;
            low = fmin(low, each->low);
            high = fmax(high, each->high);
        }
    }
    return drawn->name == CHART_SLICE ? axis_of_slices(fmin(low, high), high) : axis_of_bytes(high);
}

static void make_legend(plot *drawn) {
    const chart *plotted = chart_of(drawn);
    const char *shape = is_filled(drawn) ? "M6 0h12v12h-12z" : "M1 6h18";
    for (int i = 0; i < plotted->count; i++)
        drawn->legend[drawn->legend_count++] =
            (legend_item){plotted->series[i].label.text, phrase_of("<path class=\"%s\" d=\"%s\"/>",
                                                                   class_of(drawn, i).text, shape)};
    const chart *losses = &drawn->line->charts[CHART_LOSSES];
    for (int i = 0; drawn->name == CHART_FAULTS && i < losses->count; i++)
        drawn->legend[drawn->legend_count++] = (legend_item){
            losses->series[i].label.text, phrase_of("<path class=\"loss l%d\" d=\"M14 6h0\"/>", i)};
    if (plotted->left_out_series)
        drawn->legend[drawn->legend_count++] = (legend_item){.label = "and more, not drawn"};
}

bool plot_is_shown(const timeline *line, chart_name name) {
    return name != CHART_REMEDIES || line->charts[name].count > 0;
}

plot *plot_make(const timeline *line, chart_name name) {
    static const char *const titles[PLOT_COUNT] = {"Slice size", "Remedies", "Memory", "Faults"};
    static const char *const absences[PLOT_COUNT] = {"no step committed", "no remedies",
                                                     "no memory readings", "no faults"};
    plot *drawn = allocate(1, sizeof *drawn);
    drawn->line = line;
    drawn->name = name;
    drawn->title = titles[name];
    drawn->absence = chart_of(drawn)->count == 0 ? absences[name] : NULL;
    choose_bars(drawn);
    double low = (double)drawn->first_bar * bar_seconds(drawn);
    drawn->x = axis_of_time(low, low + (double)drawn->bars * bar_seconds(drawn), line->first_time);
    drawn->height = name == CHART_REMEDIES ? LANE_HEIGHT * chart_of(drawn)->count : PLOT_HEIGHT;
    if (name == CHART_REMEDIES)
        drawn->y = (axis){.high = 1, .unit = phrase_of("level")};
    else
        drawn->y = name == CHART_FAULTS ? axis_of_faults(drawn) : axis_of_lines(drawn);
    if (drawn->absence) drawn->y = (axis){.high = 1};
    make_legend(drawn);
    return drawn;
}

static double x_of(const plot *drawn, double time) {
    return round(PLOT_WIDTH * axis_place(&drawn->x, time));
}

static double y_of(const plot *drawn, double value) {
    return round(10 * drawn->height * (1 - axis_place(&drawn->y, value))) / 10;
}

typedef struct {
    FILE *out;
    double x, y;
    double drawn_x; /* behind x while a level stretch is held back */
} pen;

static void finish_stretch(pen *at) {
    if (at->x != at->drawn_x) fprintf(at->out, "H%g", at->drawn_x = at->x);
}

static void move_vertically(pen *at, double y) {
    if (y == at->y) return;
    finish_stretch(at);
    fprintf(at->out, "V%g", at->y = y);
}

/* A value holds until the next, and each bucket shows its whole range. */
static void draw_line(FILE *out, const plot *drawn, int index) {
    const series *values = &chart_of(drawn)->series[index];
    int64_t first = timeline_bucket_at(drawn->line, drawn->line->first_time);
    pen at = {out, -1, -1, -1};
    for (int64_t number = first; number < first + BUCKETS; number++) {
        bucket each = series_bucket(values, drawn->line, number);
        if (each.count == 0) continue;
        double x = x_of(drawn, each.last_time);
        if (each.follows_gap || at.x < 0) {
            finish_stretch(&at);
            at = (pen){out, x, y_of(drawn, each.high), x};
            fprintf(out, "M%g %gh0", at.x, at.y);
        }
        at.x = x;
        move_vertically(&at, y_of(drawn, each.high));
        move_vertically(&at, y_of(drawn, each.low));
        move_vertically(&at, y_of(drawn, each.last));
    }
    finish_stretch(&at);
}

static void draw_bars(FILE *out, const plot *drawn, int index) {
    double pitch = PLOT_WIDTH / (double)drawn->bars;
    for (int64_t bar = 0; bar < drawn->bars; bar++) {
        double count = count_in_bar(drawn, &chart_of(drawn)->series[index], bar);
        if (count == 0) continue;
        double below = stack_below(drawn, index, bar);
        double base = y_of(drawn, below);
        /* One fault among thousands still shows. */
        double top = fmin(y_of(drawn, below + count), base - 1);
        fprintf(out, "M%.1f %gV%gh%.1fV%gz", ((double)bar + 0.1) * pitch, base, top, 0.8 * pitch,
                base);
    }
}

static double highest_level(const series *values) {
    double highest = 1;
    for (const bucket *each = values->buckets; each < values->buckets + BUCKETS; each++)
        highest = fmax(highest, each->high);
    return highest;
}

/* A remedy's band stands on the floor of its lane, and its highest level fills the lane. A level
 * holds until the next, and even a single step is wide enough to be seen. */
static void draw_band(FILE *out, const plot *drawn, int index) {
    const series *values = &chart_of(drawn)->series[index];
    double heights[PLOT_WIDTH + NARROWEST_BAND + 1] = {0};
    double scale = (LANE_HEIGHT - LANE_GAP) / highest_level(values);
    int64_t first = timeline_bucket_at(drawn->line, drawn->line->first_time);
    bucket held = {0};
    for (int64_t number = first; number < first + BUCKETS; number++) {
        bucket each = series_bucket(values, drawn->line, number);
        if (each.count == 0) continue;
        int x = (int)fmin(fmax(x_of(drawn, each.last_time), 0), PLOT_WIDTH);
        int held_x =
            held.count == 0 || each.follows_gap ? x : (int)fmax(x_of(drawn, held.last_time), 0);
        for (int at = held_x; at < x + NARROWEST_BAND; at++)
            heights[at] = fmax(heights[at], ceil(scale * (at < x ? held.last : each.high)));
        held = each;
    }
    int base = LANE_HEIGHT * (index + 1);
    pen at = {out, 0, base, 0};
    fprintf(out, "M0 %d", base);
    for (size_t x = 0; x < BF_COUNT(heights); x++) {
        at.x = (double)x;
        move_vertically(&at, base - heights[x]);
    }
    fputc('z', out);
}

static void draw_losses(FILE *out, const plot *drawn) {
    const chart *losses = &drawn->line->charts[CHART_LOSSES];
    for (int i = 0; i < losses->count; i++) {
        fprintf(out, "<path class=\"loss l%d\" d=\"", i);
        const bucket *buckets = losses->series[i].buckets;
        for (const bucket *each = buckets; each < buckets + BUCKETS; each++)
            if (each->count > 0) fprintf(out, "M%g %dh0", x_of(drawn, each->last_time), 8 * i - 4);
        fputs("\"/>\n", out);
    }
}

static void draw_rule(FILE *out, double y, const char *label) {
    fprintf(out,
            "<line class=\"grid\" x2=\"100%%\" y1=\"%g\" y2=\"%g\"/>"
            "<text x=\"-8\" y=\"%g\" text-anchor=\"end\">%s</text>\n",
            y, y, y + 4, label);
}

static void draw_lanes(FILE *out, const plot *drawn) {
    for (int i = 0; i < chart_of(drawn)->count; i++) {
        phrase highest = phrase_count((int64_t)highest_level(&chart_of(drawn)->series[i]));
        draw_rule(out, LANE_HEIGHT * i + LANE_GAP, highest.text);
        draw_rule(out, LANE_HEIGHT * (i + 1), "");
    }
}

static void draw_axes(FILE *out, const plot *drawn) {
    if (drawn->name == CHART_REMEDIES) draw_lanes(out, drawn);
    for (int i = 0; i < drawn->y.tick_count; i++)
        draw_rule(out, round(y_of(drawn, drawn->y.ticks[i])), drawn->y.labels[i].text);
    for (int i = 0; i < drawn->x.tick_count; i++) {
        double x = 100 * axis_place(&drawn->x, drawn->x.ticks[i]);
        fprintf(out,
                "<line class=\"grid\" x1=\"%.2f%%\" x2=\"%.2f%%\" y2=\"%d\"/>"
                "<text x=\"%.2f%%\" y=\"%d\" text-anchor=\"middle\">%s</text>\n",
                x, x, drawn->height + 4, x, drawn->height + 18, drawn->x.labels[i].text);
    }
    fprintf(out, "<line class=\"frame\" x2=\"100%%\" y1=\"%d\" y2=\"%d\"/>\n", drawn->height,
            drawn->height);
}

static void draw_centred(FILE *out, int y, const char *text) {
    fprintf(out, "<text x=\"50%%\" y=\"%d\" text-anchor=\"middle\">%s</text>\n", y, text);
}

static void draw_series(FILE *out, const plot *drawn, bool muted) {
    for (int i = 0; i < chart_of(drawn)->count; i++) {
        if (chart_of(drawn)->series[i].is_muted != muted) continue;
        fprintf(out, "<path class=\"%s\" d=\"", class_of(drawn, i).text);
        if (drawn->name == CHART_REMEDIES)
            draw_band(out, drawn, i);
        else
            (drawn->name == CHART_FAULTS ? draw_bars : draw_line)(out, drawn, i);
        fputs("\"/>\n", out);
    }
}

void plot_draw(FILE *out, const plot *drawn, const char *placement) {
    fprintf(out, "<svg %s height=\"%d\" role=\"img\" aria-label=\"%s over time\">\n", placement,
            drawn->height, drawn->title);
    draw_axes(out, drawn);
    if (drawn->absence) draw_centred(out, drawn->height / 2, drawn->absence);
    if (drawn->name == PLOT_COUNT - 1) draw_centred(out, drawn->height + 38, drawn->x.unit.text);
    fprintf(out, "<svg viewBox=\"0 0 %d %d\" preserveAspectRatio=\"none\">\n", PLOT_WIDTH,
            drawn->height);
    draw_series(out, drawn, true);
    draw_series(out, drawn, false);
    if (drawn->name == CHART_FAULTS) draw_losses(out, drawn);
    fputs("</svg></svg>\n", out);
}
