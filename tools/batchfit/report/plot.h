/* One chart as SVG. Its text is placed in percent and its data is stretched, so the same drawing
 * is sharp and readable at any width. */
#ifndef CLI_REPORT_PLOT_H
#define CLI_REPORT_PLOT_H

#include "axis.h"
#include "output.h"
#include "timeline.h"

/* Of the data area. Labels lie outside it, to the left and below. */
enum { PLOT_WIDTH = 760, PLOT_HEIGHT = 140, LANE_HEIGHT = 36 };

enum { PLOT_COUNT = CHART_FAULTS + 1 };

typedef struct legend_item {
    const char *label;
    phrase swatch; /* SVG, 20 wide and 12 high */
} legend_item;

typedef struct plot {
    const timeline *line;
    chart_name name;
    const char *title;
    const char *absence; /* said in place of data, or NULL */
    axis x, y;
    int height; /* of the data area */
    int64_t buckets_per_bar, first_bar, bars;
    int legend_count;
    legend_item legend[2 * MAX_SERIES];
} plot;

/* The colours and classes, for light and dark. */
extern const char PLOT_STYLE[];

/* Whether a report has this plot. Most runs need no remedy, and get no plot of them. */
bool plot_is_shown(const timeline *line, chart_name name);

/* The timeline is not empty. The caller frees the plot. */
plot *plot_make(const timeline *line, chart_name name);

/* An svg element, with `placement` among its attributes. */
void plot_draw(FILE *out, const plot *drawn, const char *placement);

#endif
