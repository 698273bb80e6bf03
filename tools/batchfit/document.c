#include "document.h"

#include <string.h>

enum { LINE_WIDTH = 100, LABEL_WIDTH = 16, WIDEST_COLUMN = 40 };

static void write_element(FILE *out, const char *open, const char *text, const char *close) {
    fputs(open, out);
    write_markup(out, text);
    fputs(close, out);
}

/* The cursor is at `indent` already. */
static void write_wrapped(FILE *out, const char *text, int indent) {
    int column = indent;
    while (*text) {
        int length = (int)strcspn(text, " ");
        if (column > indent && column + 1 + length > LINE_WIDTH)
            column = fprintf(out, "\n%*s", indent, "") - 1;
        column += fprintf(out, "%s%.*s", column > indent ? " " : "", length, text);
        text += length + (text[length] == ' ');
    }
    fputc('\n', out);
}

static void write_labelled(FILE *out, const char *label, int indent, const char *text) {
    fprintf(out, "%-*s", indent, label);
    write_wrapped(out, text, indent);
}

void document_heading(const document *page, const char *text) {
    if (page->is_html)
        write_element(page->out, "<h2>", text, "</h2>\n");
    else
        fprintf(page->out, "\n%s\n", text);
}

void document_paragraph(const document *page, const char *style, const char *text) {
    if (page->is_html)
        write_element(page->out, phrase_of("<p class=\"%s\">", style).text, text, "</p>\n");
    else
        write_wrapped(page->out, text, 0);
}

void document_fact(const document *page, const char *label, const char *value) {
    if (page->is_html) {
        write_element(page->out, "<dl><dt>", label, "</dt>");
        write_element(page->out, "<dd>", value, "</dd></dl>\n");
    } else {
        write_labelled(page->out, phrase_of("  %s", label).text, LABEL_WIDTH, value);
    }
}

void document_entry(const document *page, const char *title) {
    if (page->is_html)
        write_element(page->out, "<h3>", title, "</h3>\n");
    else
        write_labelled(page->out, "", 2, title);
}

void document_detail(const document *page, const char *text) {
    if (*text == '\0') return;
    if (page->is_html)
        document_paragraph(page, "detail", text);
    else
        write_labelled(page->out, "", 4, text);
}

/* Row -1 holds the headers. */
static void fill_row(const table *content, int row, phrase cells[MAX_COLUMNS]) {
    for (int i = 0; i < MAX_COLUMNS; i++)
        cells[i] = phrase_of("%s", row < 0 && content->headers[i] ? content->headers[i] : "");
    if (row >= 0) content->fill(content->source, row, cells);
}

static void measure_columns(const table *content, int widths[MAX_COLUMNS]) {
    phrase cells[MAX_COLUMNS];
    for (int row = -1; row < content->rows; row++) {
        fill_row(content, row, cells);
        for (int i = 0; i < MAX_COLUMNS; i++) {
            int width = (int)count_characters(cells[i].text);
            if (width > widths[i] && width <= WIDEST_COLUMN) widths[i] = width;
        }
    }
}

static void write_text_table(FILE *out, const table *content) {
    int widths[MAX_COLUMNS] = {0};
    measure_columns(content, widths);
    phrase cells[MAX_COLUMNS];
    for (int row = -1; row < content->rows; row++) {
        fill_row(content, row, cells);
        for (int i = 0; i < MAX_COLUMNS; i++) {
            if (!content->headers[i]) continue;
            int spare = widths[i] - (int)count_characters(cells[i].text);
            if (spare < 0) spare = 0;
            int before = i < content->text_columns ? 0 : spare;
            fprintf(out, "  %*s%s%*s", before, "", cells[i].text, spare - before, "");
        }
        fputc('\n', out);
    }
}

static void write_html_table(FILE *out, const table *content) {
    phrase cells[MAX_COLUMNS];
    fputs("<div class=\"table\"><table>\n", out);
    for (int row = -1; row < content->rows; row++) {
        fill_row(content, row, cells);
        fputs("<tr>", out);
        for (int i = 0; i < MAX_COLUMNS; i++) {
            if (!content->headers[i]) continue;
            fprintf(out, "<%s%s>", row < 0 ? "th" : "td",
                    i < content->text_columns ? " class=\"text\"" : "");
            write_element(out, "", cells[i].text, row < 0 ? "</th>" : "</td>");
        }
        fputs("</tr>\n", out);
    }
    fputs("</table></div>\n", out);
}

void document_table(const document *page, const table *content) {
    (page->is_html ? write_html_table : write_text_table)(page->out, content);
}
