/* The part of cmocka that the kernel tests use, for a cross-compiler that has no such library. The first
 * failure ends the program. */
#ifndef TG_TESTS_KERNELS_CROSS_CMOCKA_H
#define TG_TESTS_KERNELS_CROSS_CMOCKA_H

#include <math.h>
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct CMUnitTest {
    const char *name;
    void (*run)(void **state);
};

#define print_error(...) ((void)fprintf(stderr, __VA_ARGS__))
#define _fail(file, line) (print_error("%s:%d: failed\n", file, line), exit(1))
#define fail_msg(...) (print_error(__VA_ARGS__), print_error("\n"), _fail(__FILE__, __LINE__))

#define assert_true(condition) ((condition) ? (void)0 : fail_msg("%s", #condition))
#define assert_false(condition) assert_true(!(condition))
#define assert_null(pointer) assert_true((pointer) == NULL)
#define assert_non_null(pointer) assert_true((pointer) != NULL)
#define assert_int_equal(a, b) assert_true((uintmax_t)(a) == (uintmax_t)(b))
#define assert_int_not_equal(a, b) assert_true((uintmax_t)(a) != (uintmax_t)(b))
#define assert_in_range(value, low, high) assert_true((uintmax_t)(value) - (low) <= (uintmax_t)(high) - (low))
#define assert_float_equal(a, b, tolerance) assert_true(fabs((double)(a) - (b)) <= (tolerance))
#define assert_memory_equal(a, b, bytes) assert_true(memcmp(a, b, bytes) == 0)
#define assert_string_equal(a, b) assert_true(strcmp(a, b) == 0)

static jmp_buf end_of_test;
#define skip() (print_error("skipped\n"), longjmp(end_of_test, 1))

static inline void run_test(const struct CMUnitTest *test) {
    print_error("%s\n", test->name);
    if (setjmp(end_of_test) == 0) test->run(&(void *){NULL});
}

static inline int run_tests(const struct CMUnitTest *tests, size_t count) {
    for (size_t i = 0; i < count; i++) run_test(&tests[i]);
    return 0;
}

#define cmocka_unit_test(test)                                                                               \
    { #test, test }
#define cmocka_run_group_tests(tests, setup, teardown) run_tests(tests, sizeof(tests) / sizeof *(tests))

#endif
