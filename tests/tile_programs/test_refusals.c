/* Hand-written programs that are wrong, or too large, and what their authors are told. */
#include "base/number.h"
#include "tests/tile_programs/building.h"

static tg_tile_program *program;
static tg_routine *entry;
static tg_tile_tensor *x, *y;

static void restart(void) {
    tg_tile_program_destroy(program);
    program = new_program((tg_machine_options){0});
    entry = new_routine(program, "main");
    x = new_vector(program, "x", 8);
    y = new_vector(program, "y", 8);
    tg_tile_tensor_initialize(x, NULL);
}

static tg_status compile(void) {
    tg_tile_executor *executor = NULL;
    tg_status status = tg_tile_executor_create(entry, &executor);
    assert_true((status == TG_OK) == (executor != NULL));
    tg_tile_executor_destroy(executor);
    return status;
}

static tg_status ignore(void *context, const tg_array *array) {
    (void)context, (void)array;
    return TG_OK;
}

TEST(two_vertices_may_not_write_one_element) {
    restart();
    tg_tile_set *set = new_set(program, "clash");
    tg_routine_execute(entry, set);
    add_vertex(set, 1, add_constant, 0, USES({TG_ACCESS_WRITE, part(x, 0, 4)}));
    add_vertex(set, 2, add_constant, 0,
               USES({TG_ACCESS_WRITE, part(x, 4, 8)}, {TG_ACCESS_WRITE, part(y, 0, 8)}));
    assert_ok(compile());
    add_vertex(set, 5, add_constant, 0, USES({TG_ACCESS_UPDATE, part(x, 6, 7)}));
    assert_fails(compile(), TG_INVALID,
                 "vertices 1 and 2 of set 'clash', on tiles 2 and 5, both write element [6] of tensor 'x'");

    restart();
    set = new_set(program, "twice");
    tg_routine_execute(entry, set);
    add_vertex(set, 1, add_constant, 0,
               USES({TG_ACCESS_WRITE, part(x, 0, 4)}, {TG_ACCESS_WRITE, part(x, 3, 5)}));
    assert_fails(compile(), TG_INVALID, "operands 0 and 1 of vertex 0 of set 'twice' both write element [3]");
}

TEST(every_element_has_one_tile) {
    restart();
    tg_tile_tensor *grid = NULL;
    tg_tile_tensor_create(program, "grid", TG_F32, TG_SHAPE(4, 4), &grid);
    assert_fails(compile(), TG_INVALID, "element [0, 0] of tensor 'grid' is not mapped");
    tg_region_map(part(grid, 0, 3), 0);
    tg_region_map(tg_region_slice(part(grid, 3, 4), 1, 0, 3), 1);
    assert_fails(compile(), TG_INVALID, "element [3, 3] of tensor 'grid' is not mapped");
    tg_region_map(tg_region_slice(part(grid, 3, 4), 1, 3, 4), 2);
    assert_ok(compile());
    tg_region_map(tg_region_slice(part(grid, 1, 2), 1, 2, 3), 6);
    assert_fails(compile(), TG_INVALID, "element [1, 2] of tensor 'grid' is mapped twice, to tiles 0 and 6");
}

TEST(a_read_needs_an_earlier_write) {
    restart();
    tg_routine_call(entry, adder(program, y, 1));
    tg_routine_copy(entry, tg_region_whole(x), tg_region_whole(y));
    assert_fails(compile(), TG_INVALID,
                 "set 'add' reads element [0] of tensor 'y', which nothing has written");
    tg_tile_tensor_initialize(y, NULL);
    assert_ok(compile());

    restart();
    tg_routine *writes = new_routine(program, "writes");
    tg_routine_call(entry, writes);
    tg_routine_stream_out(entry, y, ignore, NULL);
    tg_routine_copy(writes, part(x, 0, 3), part(y, 0, 3));
    tg_routine_copy(writes, part(x, 0, 4), part(y, 4, 8));
    assert_fails(compile(), TG_INVALID, "a stream in routine 'main' reads element [3] of tensor 'y'");
    tg_routine_copy(writes, part(y, 0, 3), part(y, 2, 5));
    assert_ok(compile());
}

TEST(a_branch_may_read_what_an_earlier_round_wrote) {
    restart();
    tg_tile_tensor *started = new_vector(program, "started", 1);
    tg_routine *use = adder(program, y, 1);
    tg_routine_if(entry, started, use, NULL);
    assert_fails(compile(), TG_INVALID,
                 "a control step of routine 'main' reads element [0] of tensor 'started'");
    tg_tile_tensor_initialize(started, NULL);
    assert_fails(compile(), TG_INVALID, "tensor 'y', which nothing has written");
    tg_routine_stream_in(entry, y, ignore, NULL);
    assert_ok(compile());
}

TEST(a_plan_that_does_not_fit_never_runs) {
    restart();
    tg_tile_plan plan = TG_TILE_PLAN_INIT;
    assert_ok(tg_routine_plan(entry, &plan));
    assert_true(plan.fits);
    int64_t room = plan.tile_bytes_limit - plan.code_bytes - 16; /* x and y each take 8 bytes of tile 4 */
    tg_tile_tensor *large = NULL;
    tg_tile_tensor_create(program, "large", TG_U8, TG_SHAPE(room), &large);
    tg_region_map(tg_region_whole(large), 4);
    assert_ok(tg_routine_plan(entry, &plan));
    assert_true(plan.fits && plan.fullest_tile == 4 && plan.tile_bytes_max == plan.tile_bytes_limit);
    assert_ok(compile());

    tg_tile_set *set = new_set(program, "gather");
    add_vertex(set, 4, add_constant, 0, USES({TG_ACCESS_UPDATE, tg_region_whole(x)}));
    tg_routine_execute(entry, set);
    assert_ok(tg_routine_plan(entry, &plan));
    assert_true(!plan.fits && plan.tile_bytes_max == plan.tile_bytes_limit + 32);
    assert_fails(compile(), TG_DOES_NOT_FIT, "tile 4 of device 0 needs");
    assert_fails(compile(), TG_DOES_NOT_FIT, "at the set 'gather'. The largest live there:");
    assert_fails(compile(), TG_DOES_NOT_FIT, " bytes  large\n");
}

TEST(routines_may_not_recur_or_multiply_without_end) {
    restart();
    tg_routine *other = new_routine(program, "other");
    tg_routine_repeat(entry, 2, other);
    tg_routine_call(other, entry);
    assert_fails(compile(), TG_INVALID, "routine 'main' is used within itself");
    for (int uses = 1; uses <= 2; uses++) {
        restart();
        for (int level = 0; level < (uses == 1 ? 5000 : 60); level++) {
            tg_routine *outer = new_routine(program, NULL);
            for (int use = 0; use < uses; use++) tg_routine_call(outer, entry);
            entry = outer;
        }
        assert_fails(compile(), TG_UNSUPPORTED, uses == 1 ? "nested more than" : "calls are unrolled");
    }
}

#define REFUSED(call, fragment)                                                                              \
    do {                                                                                                     \
        restart();                                                                                           \
        assert_fails(call, TG_INVALID, fragment);                                                            \
        tg_routine_call(new_routine(program, "later"), adder(program, new_vector(program, "z", 2), 1));      \
        assert_fails(compile(), TG_INVALID, fragment);                                                       \
    } while (0)

TEST(a_result_needs_a_place) {
    restart();
    assert_fails(tg_tile_program_create(NULL, NULL), TG_INVALID,
                 "tg_tile_program_create: out_program is NULL");
    assert_fails(tg_tile_tensor_create(program, "t", TG_F32, TG_SHAPE(1), NULL), TG_INVALID,
                 "out_tensor is NULL");
    assert_fails(tg_tile_set_create(program, "s", NULL), TG_INVALID, "out_set is NULL");
    assert_fails(tg_routine_create(program, "r", NULL), TG_INVALID, "out_routine is NULL");
    assert_fails(tg_tile_executor_create(entry, NULL), TG_INVALID, "out_executor is NULL");
}

static tg_status refuse_stream(void *reason, const tg_array *array) {
    (void)array;
    return reason ? tg_report_failure(TG_IO_ERROR, reason) : TG_IO_ERROR;
}

TEST(a_failed_callback_gives_its_own_reason_and_no_earlier_one) {
    char *reasons[] = {"the disk is gone", NULL};
    for (int i = 0; i < 2; i++) {
        restart();
        tg_tile_executor *executor = NULL;
        tg_routine_stream_in(entry, x, refuse_stream, reasons[i]);
        assert_ok(tg_tile_executor_create(entry, &executor));
        assert_fails(tg_tile_executor_run(executor), TG_IO_ERROR,
                     reasons[i] ? "ended the run: the disk is gone"
                                : "ended the run: the callback gave no reason");
        tg_tile_executor_destroy(executor);
    }
}

TEST(a_bad_call_is_explained_and_remembered) {
    tg_tile_tensor *made = NULL;
    tg_tile_program *stranger = new_program((tg_machine_options){0});
    REFUSED(tg_tile_tensor_create(program, "t", TG_F32, TG_SHAPE(-1), &made), "tensor 't' cannot be [-1]");
    REFUSED(tg_tile_tensor_create(program, "t", TG_F32, TG_SHAPE(1 << 30, 1 << 30), &made), "too large");
    REFUSED(tg_tile_tensor_create(program, "t", TG_DTYPE_COUNT, TG_SHAPE(1), &made), "no known type");
    REFUSED(tg_region_map(part(x, 0, 9), 0), "takes [0, 9) of dimension 0, but tensor 'x' is [8]");
    REFUSED(tg_region_map(tg_region_slice(tg_region_whole(x), 1, 0, 1), 0), "has no dimension 1");
    REFUSED(tg_region_map(part(x, 0, 1), TILES), "there is no tile 7");
    REFUSED(add_vertex(new_set(program, "s"), -1, add_constant, 0, NULL, 0),
            "vertex 0 of set 's': there is no tile -1");
    REFUSED(add_vertex(new_set(program, "s"), 0, NULL, 0, NULL, 0), "no function");
    REFUSED(add_vertex(new_set(program, "s"), 0, add_constant, 0, NULL, 25), "25 operands");
    REFUSED(add_vertex(new_set(program, "s"), 0, add_constant, 0, USES({0, part(x, 0, 1)})), "neither read");
    REFUSED(add_vertex(new_set(program, "s"), 0, add_constant, 0, USES({TG_ACCESS_READ, part(x, 2, 1)})),
            "operand 0: a region");
    REFUSED(tg_tile_set_add_vertex(new_set(program, "s"), &(tg_vertex_options){0}), "tg_vertex_options_init");
    REFUSED(tg_routine_copy(entry, part(x, 0, 2), part(y, 0, 3)),
            "cannot copy int32[2] of 'x' to int32[3] of 'y'");
    REFUSED(tg_routine_if(entry, x, entry, NULL), "a condition or a count has one element");
    REFUSED(tg_routine_repeat(entry, -1, entry), "step 0 of routine 'main': cannot repeat -1 times");
    REFUSED(tg_routine_call(entry, NULL), "the routine is NULL");
    REFUSED(tg_routine_stream_in(entry, x, NULL, NULL), "no callback");
    REFUSED(tg_routine_execute(entry, new_set(stranger, "alien")), "set 'alien' belongs to another program");
    tg_tile_program_destroy(stranger);
    assert_fails(tg_routine_call(NULL, entry), TG_INVALID, "is NULL");
}

TEST(the_host_copies_whole_tensors_that_the_executor_has) {
    restart();
    tg_tile_executor *executor = NULL;
    int32_t values[8];
    assert_ok(tg_tile_executor_create(entry, &executor));
    assert_fails(tg_tile_executor_read(executor, x, values, 4), TG_INVALID, "takes 32 bytes, not 4");
    assert_fails(tg_tile_executor_read(executor, new_vector(program, "late", 8), values, 32), TG_INVALID,
                 "after the executor");
    tg_tile_executor_destroy(executor);
}

static tg_status build_and_compile(tg_exchange_mode exchange) {
    tg_machine_options machine = {
        .size = sizeof machine, .tile_count = TILES, .exchange = exchange, .worker_count = 1};
    tg_tile_program_destroy(program);
    TG_TRY(tg_tile_program_create(&machine, &program));
    entry = new_routine(program, "main");
    x = new_vector(program, "x", 8);
    y = new_vector(program, "y", 1);
    tg_tile_tensor_initialize(y, (int32_t[]){1});
    tg_routine_stream_in(entry, x, ignore, NULL);
    tg_routine_copy(entry, part(x, 0, 7), part(x, 1, 8));
    tg_routine_while(entry, NULL, y, adder(program, y, -1));
    return compile();
}

TEST(running_out_of_memory_anywhere_is_reported) {
    for (tg_exchange_mode exchange = TG_EXCHANGE_DIRECT; exchange <= TG_EXCHANGE_ISOLATED; exchange++) {
        assert_ok(build_and_compile(exchange));
        int64_t before = tg_alloc_count();
        assert_ok(build_and_compile(exchange));
        for (int64_t number = tg_alloc_count() - before; number > 0; number--) {
            tg_alloc_fail_at(tg_alloc_count() + number);
            assert_fails(build_and_compile(exchange), TG_NO_MEMORY, "out of memory");
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(two_vertices_may_not_write_one_element),
        cmocka_unit_test(every_element_has_one_tile),
        cmocka_unit_test(a_read_needs_an_earlier_write),
        cmocka_unit_test(a_branch_may_read_what_an_earlier_round_wrote),
        cmocka_unit_test(a_plan_that_does_not_fit_never_runs),
        cmocka_unit_test(routines_may_not_recur_or_multiply_without_end),
        cmocka_unit_test(a_result_needs_a_place),
        cmocka_unit_test(a_failed_callback_gives_its_own_reason_and_no_earlier_one),
        cmocka_unit_test(a_bad_call_is_explained_and_remembered),
        cmocka_unit_test(the_host_copies_whole_tensors_that_the_executor_has),
        cmocka_unit_test(running_out_of_memory_anywhere_is_reported),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    tg_tile_program_destroy(program);
    return failed;
}
