/* Headings, paragraphs and tables, for a terminal or as HTML. All text is visible already. */
#ifndef CLI_DOCUMENT_H
#define CLI_DOCUMENT_H

#include "output.h"

enum { MAX_COLUMNS = 10 };

typedef struct document {
    FILE *out;
    bool is_html;
} document;

typedef struct table {
    const char *headers[MAX_COLUMNS]; /* a column without one is left out */
    int text_columns;                 /* the first ones; the others hold numbers */
    int rows;
    void (*fill)(const void *source, int row, phrase cells[MAX_COLUMNS]);
    const void *source;
} table;

void document_heading(const document *page, const char *text);

/* `style` is a class in HTML. */
void document_paragraph(const document *page, const char *style, const char *text);

/* A short label, with its value beside it. */
void document_fact(const document *page, const char *label, const char *value);

/* Begins an entry. Its details follow, and empty ones are left out. */
void document_entry(const document *page, const char *title);
void document_detail(const document *page, const char *text);

void document_table(const document *page, const table *content);

#endif
