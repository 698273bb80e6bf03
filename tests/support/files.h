/* Files in a folder of the test's own, which is the working folder while the test runs. */
#ifndef TESTS_FILES_H
#define TESTS_FILES_H

#include "rig.h"

int enter_folder(void **state);
int leave_folder(void **state);

#define FOLDER_TEST(name) cmocka_unit_test_setup_teardown(name, enter_folder, leave_folder)

/* Valid until the next call. A missing file is empty. */
char *read_text(const char *path);

/* Makes the folders on the way. */
void write_text(const char *path, const char *text);

int count_in(const char *text, const char *part);

#endif
