/* The report as a web page. */
#include <stdlib.h>

#include "formats.h"
#include "plot.h"

static const char PAGE_STYLE[] =
    "html{color-scheme:light dark;background:var(--paper);color:var(--ink);"
    "font:16px/1.5 system-ui,sans-serif;-webkit-text-size-adjust:100%}\n"
    "body{max-width:56rem;margin:0 auto;padding:1.5rem 1rem 3rem;overflow-wrap:anywhere}\n"
    "h1{font-size:1.5rem;margin:0}h1 small{display:block;font-size:1rem;font-weight:400;"
    "color:var(--faint)}\n"
    "h2{font-size:1.2rem;margin:2rem 0 .5rem;padding-top:1rem;border-top:1px solid var(--rule)}\n"
    "h3{font-size:1rem;margin:1rem 0 .1rem}p{margin:.2rem 0}.note{color:var(--faint)}\n"
    ".good,.mixed,.bad{margin:1.2rem 0;padding:.6rem 1rem;font-size:1.1rem;border-left:4px solid "
    "var(--tone);background:#8881}.good{--tone:var(--c2)}.mixed{--tone:var(--c1)}"
    ".bad{--tone:var(--bad)}\n"
    "dl{display:flex;margin:.25rem 0}dt{flex:0 0 6.5rem;color:var(--faint)}dd{margin:0}\n"
    "figure{margin:1rem 1.2rem 2.6rem 3rem}figure:last-of-type{margin-bottom:3.6rem}"
    "figure>svg{display:block}\n"
    "figcaption{margin:0 0 .9rem -3rem;display:flex;flex-wrap:wrap;gap:0 1rem;"
    "align-items:baseline;font-size:.85rem;color:var(--faint)}\n"
    "figcaption b{font-size:1rem;color:var(--ink)}figcaption span:first-child{flex-basis:100%}"
    "figcaption svg{margin-right:.35rem;vertical-align:-1px}\n"
    ".table{overflow-x:auto}table{border-collapse:collapse;min-width:100%;font-size:.9rem;"
    "font-variant-numeric:tabular-nums}\n"
    "th,td{padding:.3rem .5rem;text-align:right;white-space:nowrap;border-bottom:1px solid "
    "var(--rule)}th{color:var(--faint);font-weight:400}.text{text-align:left;padding-left:0}\n";

static void write_figure(FILE *out, const timeline *charts, chart_name name) {
    if (!plot_is_shown(charts, name)) return;
    plot *drawn = plot_make(charts, name);
    fprintf(out, "<figure><figcaption><span><b>%s</b> %s</span>\n", drawn->title,
            drawn->y.unit.text);
    for (int i = 0; i < drawn->legend_count; i++) {
        fprintf(out, "<span><svg width=\"20\" height=\"12\">%s</svg>",
                drawn->legend[i].swatch.text);
        write_markup(out, drawn->legend[i].label);
        fputs("</span>\n", out);
    }
    fputs("</figcaption>\n", out);
    plot_draw(out, drawn, "width=\"100%\"");
    fputs("</figure>\n", out);
    free(drawn);
}

void report_write_html(FILE *out, const report *content) {
    const document page = {out, true};
    fputs("<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\n"
          "<meta name=\"viewport\" content=\"width=device-width,initial-scale=1\">\n"
          "<meta http-equiv=\"Content-Security-Policy\" "
          "content=\"default-src 'none';style-src 'unsafe-inline'\">\n<title>batchfit: ",
          out);
    write_markup(out, content->title.text);
    fprintf(out, "</title>\n<style>\n%s%s</style></head>\n<body><h1>batchfit report <small>",
            PLOT_STYLE, PAGE_STYLE);
    write_markup(out, content->title.text);
    fputs("</small></h1>\n", out);
    prose_write_overview(&page, &content->sum);
    if (content->sum.lines > 0) {
        document_heading(&page, "Over time");
        for (chart_name name = 0; (int)name < PLOT_COUNT; name++)
            write_figure(out, &content->charts, name);
    }
    prose_write_details(&page, &content->sum);
    fputs("</body></html>\n", out);
}
