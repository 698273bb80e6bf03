/* The forms that a report takes. The summary is finished. */
#ifndef CLI_REPORT_FORMATS_H
#define CLI_REPORT_FORMATS_H

#include "document.h"
#include "summary.h"
#include "timeline.h"

typedef struct report {
    phrase title; /* names the journals */
    summary sum;
    timeline charts;
} report;

void report_write_text(FILE *out, const report *content);
void report_write_json(FILE *out, const report *content);
void report_write_html(FILE *out, const report *content);
void report_write_svg(FILE *out, const report *content);

/* The words that the terminal and the page share. The page has its plots between them. */
void prose_write_overview(const document *page, const summary *sum);
void prose_write_details(const document *page, const summary *sum);

/* What limits this summary, counted from 0. Empty past the last. */
phrase prose_note_at(const summary *sum, int index);

#endif
