/* A temporary folder to work in, so that tests name their files plainly and leave none behind. */
#ifndef TG_TESTS_SUPPORT_SCRATCH_H
#define TG_TESTS_SUPPORT_SCRATCH_H

/* cmocka's set-up and tear-down, of a group or of a test. The state is the folder's path. */
int enter_scratch(void **state);
int leave_scratch(void **state);

/* Removes the folder's files, and returns how many there were. */
int empty_scratch(void);

#endif
