#include <string.h>

#include "base/message.h"
#include "tests/support/check.h"

TEST(items_have_separators_between_them) {
    tg_message message = {""};
    tg_message_add(&message, "; ", "%d", 1);
    tg_message_add(&message, "; ", "%s", "two");
    tg_message_list(&message, "three");
    assert_string_equal(message.text, "1; two, three");
}

TEST(what_grows_too_long_ends_in_dots) {
    tg_message whole = {""};
    tg_message list = {""};
    for (int i = 0; i < 2000; i++) {
        tg_message_add(&whole, ", ", "item");
        tg_message_list(&list, "item");
    }
    assert_int_equal(strlen(whole.text), sizeof whole.text - 1);
    assert_in_range(strlen(list.text), 200, 400);
    assert_string_equal(whole.text + strlen(whole.text) - 3, "...");
    assert_string_equal(list.text + strlen(list.text) - 3, "...");
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(items_have_separators_between_them),
                                       cmocka_unit_test(what_grows_too_long_ends_in_dots)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
