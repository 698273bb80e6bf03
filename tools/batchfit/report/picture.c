/* The report's plots as one SVG picture. */
#include <stdlib.h>

#include "formats.h"
#include "plot.h"

enum {
    MARGIN = 16,
    AXIS_WIDTH = 64,
    PICTURE_WIDTH = AXIS_WIDTH + PLOT_WIDTH + 2 * MARGIN,
    ROW_HEIGHT = 18,
    SWATCH_WIDTH = 26,
    /* A picture cannot measure its text, so this is a wide guess. */
    CHARACTER_WIDTH = 7,
    LEGEND_LEFT = 250,
};

/* Gives the top of its last row. With `out` NULL it only measures. */
static int write_legend(FILE *out, const plot *drawn, int top) {
    int x = LEGEND_LEFT;
    for (int i = 0; i < drawn->legend_count; i++) {
        const legend_item *item = &drawn->legend[i];
        int width = SWATCH_WIDTH + CHARACTER_WIDTH * (int)count_characters(item->label);
        if (x + width > PICTURE_WIDTH - MARGIN) {
            x = MARGIN;
            top += ROW_HEIGHT;
        }
        if (out) {
            fprintf(out, "<g transform=\"translate(%d %d)\">%s<text x=\"%d\" y=\"10\">", x, top,
                    item->swatch.text, SWATCH_WIDTH);
            write_markup(out, item->label);
            fputs("</text></g>\n", out);
        }
        x += width + MARGIN;
    }
    return top;
}

/* Gives its bottom. With `out` NULL it only measures. */
static int write_panel(FILE *out, const timeline *charts, chart_name name, int top) {
    if (!plot_is_shown(charts, name)) return top;
    plot *drawn = plot_make(charts, name);
    int plot_top = write_legend(out, drawn, top) + ROW_HEIGHT + 10;
    if (out) {
        fprintf(out, "<text x=\"%d\" y=\"%d\"><tspan class=\"title\">%s</tspan> %s</text>\n",
                MARGIN, top + 10, drawn->title, drawn->y.unit.text);
        phrase place =
            phrase_of("x=\"%d\" y=\"%d\" width=\"%d\"", AXIS_WIDTH, plot_top, PLOT_WIDTH);
        plot_draw(out, drawn, place.text);
    }
    int bottom = plot_top + drawn->height + 2 * ROW_HEIGHT;
    free(drawn);
    return bottom;
}

static int write_panels(FILE *out, const report *content) {
    int bottom = MARGIN;
    if (content->sum.lines == 0 && out)
        fprintf(out, "<text x=\"%d\" y=\"20\">The journal is empty.</text>\n", MARGIN);
    for (chart_name name = 0; content->sum.lines > 0 && (int)name < PLOT_COUNT; name++)
        bottom = write_panel(out, &content->charts, name, bottom);
    return bottom + MARGIN;
}

void report_write_svg(FILE *out, const report *content) {
    int height = write_panels(NULL, content);
    fprintf(out,
            "<svg xmlns=\"http://www.w3.org/2000/svg\" viewBox=\"0 0 %d %d\" width=\"%d\" "
            "height=\"%d\">\n<title>Slice size, memory and faults over time</title>\n<style>\n%s"
            ".title{font-size:15px;font-weight:600;fill:var(--ink)}.paper{fill:var(--paper)}\n"
            "</style>\n<rect class=\"paper\" width=\"100%%\" height=\"100%%\" rx=\"6\"/>\n",
            PICTURE_WIDTH, height, PICTURE_WIDTH, height, PLOT_STYLE);
    write_panels(out, content);
    fputs("</svg>\n", out);
}
