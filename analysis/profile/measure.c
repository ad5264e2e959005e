/* From the events of a recording to each device's parts, each layer's costs and each step's chart.
 *
 * The step's length and its parts are means over the middle half of the steps by length, so that they add up.
 * A layer's cost is a median over the steps, since one stray pause can be many times a small layer's time. */
#include <math.h>
#include <stdlib.h>

#include "analysis/profile/profile.h"
#include "base/median.h"

static const double LONG_WAIT = 0.01; /* of a step */
enum { UPDATE_PIECES = 8 };

/* Where an event begins or ends. */
typedef struct edge {
    double time;
    int32_t event;
    int32_t rise; /* in the number of events that are going on */
} edge;

typedef struct meter {
    tg_profile *profile;
    tg_heap heap;
    double *weights; /* by step: its share in the means */
    edge *edges;
    double *shares; /* by event of the track in hand: its share of the device's time */
    /* By activity, then step: a device's time, and the cores'. */
    double *device_seconds, *core_seconds;
    TG_LIST(double) delays;
} meter;

static int compare_edges(const void *left, const void *right) {
    const edge *a = left;
    const edge *b = right;
    return a->time != b->time ? (a->time > b->time) - (a->time < b->time) : b->rise - a->rise;
}

static double step_seconds(const tg_profile_rank *rank, int32_t step) {
    return rank->steps[step].at[TG_MARK_END] - rank->steps[step].at[TG_MARK_BEGIN] + rank->between;
}

static tg_status choose_steps(meter *self) {
    tg_recording *recording = &self->profile->recording;
    int32_t count = recording->step_count;
    double *gaps = TG_HEAP_NEW(&self->heap, double, count);
    edge *lengths = TG_HEAP_NEW(&self->heap, edge, count);
    if (!gaps || !lengths || !(self->weights = TG_HEAP_NEW(&self->heap, double, count))) return TG_NO_MEMORY;
    for (tg_profile_rank *rank = recording->ranks; rank < recording->ranks + recording->rank_count; rank++) {
        for (int32_t s = 1; s < count; s++)
            gaps[s - 1] = rank->steps[s].at[TG_MARK_BEGIN] - rank->steps[s - 1].at[TG_MARK_END];
        rank->between = tg_median(gaps, count - 1);
    }
    for (int32_t s = 0; s < count; s++) lengths[s] = (edge){step_seconds(recording->ranks, s), s, 0};
    qsort(lengths, (size_t)count, sizeof *lengths, compare_edges);
    int32_t left_out = (count + 1) / 4;
    for (int32_t i = left_out; i < count - left_out; i++) {
        self->weights[lengths[i].event] = 1.0 / (count - 2 * left_out);
        self->profile->step_seconds += lengths[i].time / (count - 2 * left_out);
    }
    recording->median_step = lengths[(count - 1) / 2].event;
    return TG_OK;
}

/* Divides each instant among the events that are going on. Returns the time in which there are none. */
static double share_time(meter *self, const tg_traced *events, int32_t count, const tg_step_marks *marks) {
    int32_t edge_count = 0;
    for (int32_t e = 0; e < count; e++) {
        self->shares[e] = 0;
        if (events[e].event.is_sleep) continue;
        self->edges[edge_count++] = (edge){events[e].event.begin, e, 1};
        self->edges[edge_count++] = (edge){events[e].event.end, e, -1};
    }
    qsort(self->edges, (size_t)edge_count, sizeof *self->edges, compare_edges);
    double now = marks->at[TG_MARK_FED];
    double waited = 0;
    double each = 0; /* the share of an event that had been going on all along */
    int32_t going = 0;
    for (const edge *at = self->edges; at < self->edges + edge_count; at++) {
        if (going > 0)
            each += (at->time - now) / going;
        else
            waited += at->time - now;
        self->shares[at->event] -= at->rise * each;
        going += at->rise;
        now = at->time;
    }
    return waited + marks->at[TG_MARK_AGREED] - now;
}

/* A device that shares its cores is given the time that it would take with its due of them, or with one. */
static void charge(meter *self, const tg_traced *traced, double share, double weight) {
    tg_profile *profile = self->profile;
    tg_recording *recording = &profile->recording;
    const tg_trace_event *event = &traced->event;
    const tg_activity *activity = &profile->activities[event->tag.instruction];
    double length = event->end - event->begin;
    double exchanging = length > 0 ? fmin(event->exchanging / length, 1) : 0;
    profile->parts[traced->track].seconds[TG_PART_EXCHANGE] += weight * share * exchanging;
    profile->parts[traced->track].seconds[activity->part] += weight * share * (1 - exchanging);
    recording->worker_busy_share += weight * length / recording->worker_count;

    double cores = fmax((double)recording->worker_count / profile->track_count, 1);
    int64_t place = (int64_t)event->tag.instruction * recording->step_count + traced->step;
    self->device_seconds[place] += recording->has_own_workers ? share : length / cores;
    self->core_seconds[place] += length;
}

static void settle_costs(const meter *self) {
    tg_profile *profile = self->profile;
    int32_t count = profile->recording.step_count;
    for (int32_t s = 0; s < profile->shape.stages; s++) profile->stages[s].transfers = (tg_times){0};
    for (int32_t l = 0; l < profile->layer_count; l++) {
        profile->layers[l].times = (tg_times){0};
        profile->layers[l].core_seconds = 0;
    }
    for (int64_t row = 0; row < profile->activity_count; row++) {
        const tg_activity *activity = &profile->activities[row];
        if (!activity->name) continue;
        tg_bar_kind kind = activity->kind;
        tg_activity_times(profile, activity)->seconds[kind] +=
            tg_median(self->device_seconds + row * count, count) / profile->replica_count /
            (kind == TG_BAR_UPDATE ? 1 : profile->shape.micro_batches);
        if (activity->layer != TG_NONE)
            profile->layers[activity->layer].core_seconds +=
                tg_median(self->core_seconds + row * count, count) / profile->replica_count;
    }
}

/* What follows the last action, in pieces where it waits long for another device. */
static void draw_update(const tg_traced *events, int32_t count, double actions_end, tg_chart *chart) {
    tg_bar *piece = NULL;
    int piece_count = 0;
    for (const tg_traced *traced = events; traced < events + count; traced++) {
        const tg_trace_event *event = &traced->event;
        if (event->is_sleep || event->end <= actions_end) continue;
        if (!piece ||
            (event->begin > piece->end + LONG_WAIT * chart->seconds && piece_count < UPDATE_PIECES)) {
            piece = &chart->bars[chart->bar_count++];
            *piece = (tg_bar){TG_BAR_UPDATE, traced->track, TG_NONE, TG_NONE,
                              .start = fmax(event->begin, actions_end)};
            piece_count++;
        }
        piece->end = fmax(piece->end, event->end);
    }
}

/* An action starts when its input has come, though it may read a stream before that. */
static void draw_track(const tg_profile *profile, const tg_traced *events, int32_t count, tg_chart *chart) {
    tg_bar *bar = NULL;
    int32_t call = TG_NONE;
    bool has_received = false;
    for (const tg_traced *traced = events; traced < events + count; traced++) {
        const tg_trace_event *event = &traced->event;
        if (event->is_sleep || event->tag.call == TG_NONE) continue;
        if (!bar || event->tag.call != call) {
            call = event->tag.call;
            bar = &chart->bars[chart->bar_count++];
            *bar = *tg_event_call(profile, event);
            bar->track = traced->track;
            bar->start = event->begin;
            has_received = false;
        }
        if (profile->activities[event->tag.instruction].receives && !has_received) bar->start = event->begin;
        has_received |= profile->activities[event->tag.instruction].receives;
        bar->end = fmax(bar->end, event->end);
    }
    draw_update(events, count, bar ? bar->end : 0, chart);
}

static tg_status note_delays(meter *self, const tg_chart *chart) {
    for (const tg_bar *bar = chart->bars; bar < chart->bars + chart->bar_count; bar++) {
        if (bar->input == TG_NONE) continue;
        const tg_bar *input = &chart->bars[bar->input];
        bool was_idle = bar == chart->bars || bar[-1].track != bar->track || bar[-1].end < input->end;
        if (input->track != bar->track && was_idle)
            TG_TRY(TG_PUSH(self->delays, fmax(bar->start - input->end, 0)));
    }
    return TG_OK;
}

static void charge_host(meter *self, int32_t step, int32_t track) {
    tg_profile *profile = self->profile;
    const tg_profile_rank *rank = &profile->recording.ranks[profile->recording.rank_of_track[track]];
    const double *at = rank->steps[step].at;
    double data = self->weights[step] * (at[TG_MARK_FED] - at[TG_MARK_BEGIN]);
    double host = self->weights[step] * (at[TG_MARK_END] - at[TG_MARK_AGREED] + rank->between);
    profile->parts[track].seconds[TG_PART_DATA] += data;
    profile->parts[track].seconds[TG_PART_HOST] += host;
    profile->data_seconds = fmax(profile->data_seconds, profile->parts[track].seconds[TG_PART_DATA]);
    profile->host_seconds += host / profile->track_count;
}

/* Takes the step's events from *next on. */
static tg_status measure_step(meter *self, int32_t step, const tg_traced **next) {
    tg_profile *profile = self->profile;
    tg_recording *recording = &profile->recording;
    const tg_traced *end = *next;
    while (end < recording->events + recording->event_count && end->step == step) end++;
    tg_chart *chart = &recording->charts[step];
    int64_t most_bars =
        (int64_t)profile->call_count * profile->replica_count + profile->track_count * UPDATE_PIECES;
    *chart = (tg_chart){TG_HEAP_NEW(&profile->heap, tg_bar, most_bars), .track_count = profile->track_count,
                        .seconds = step_seconds(recording->ranks, step)};
    if (!chart->bars) return TG_NO_MEMORY;
    for (int32_t track = 0; track < profile->track_count; track++) {
        const tg_traced *events = *next;
        while (*next < end && (*next)->track == track) ++*next;
        int32_t count = (int32_t)(*next - events);
        const tg_step_marks *marks = &recording->ranks[recording->rank_of_track[track]].steps[step];
        double waited = share_time(self, events, count, marks);
        chart->idle_share +=
            waited / (marks->at[TG_MARK_AGREED] - marks->at[TG_MARK_FED]) / chart->track_count;
        profile->parts[track].seconds[TG_PART_WAITING] += self->weights[step] * waited;
        charge_host(self, step, track);
        for (int32_t e = 0; e < count; e++) {
            recording->sleep_count += events[e].event.is_sleep;
            recording->steal_count += events[e].event.victim != TG_NONE;
            if (!events[e].event.is_sleep) charge(self, &events[e], self->shares[e], self->weights[step]);
        }
        if (count > 0) draw_track(profile, events, count, chart);
    }
    TG_TRY(tg_chart_connect_measured(chart, &profile->shape));
    return recording->has_own_workers ? note_delays(self, chart) : TG_OK;
}

/* The step is the first rank's. Ranks keep pace only on average, so in the chosen steps another may be ahead
 * or behind, and what it lacks or has over is waiting that fell in a neighbouring step. */
static void even_out_ranks(const meter *self) {
    tg_profile *profile = self->profile;
    const tg_recording *recording = &profile->recording;
    for (int32_t track = 0; track < profile->track_count; track++) {
        const tg_profile_rank *rank = &recording->ranks[recording->rank_of_track[track]];
        double *waiting = &profile->parts[track].seconds[TG_PART_WAITING];
        for (int32_t s = 0; s < recording->step_count; s++)
            *waiting += self->weights[s] * (step_seconds(recording->ranks, s) - step_seconds(rank, s));
        *waiting = fmax(*waiting, 0);
    }
}

static tg_status measure(meter *self) {
    tg_profile *profile = self->profile;
    tg_recording *recording = &profile->recording;
    profile->step_seconds = 0;
    int64_t cost_count = (int64_t)profile->activity_count * recording->step_count;
    self->device_seconds = TG_HEAP_NEW(&self->heap, double, cost_count);
    self->core_seconds = TG_HEAP_NEW(&self->heap, double, cost_count);
    if (!self->device_seconds || !self->core_seconds) return TG_NO_MEMORY;
    profile->parts = TG_HEAP_NEW(&profile->heap, tg_step_parts, profile->track_count);
    recording->charts = TG_HEAP_NEW(&profile->heap, tg_chart, recording->step_count);
    self->edges = TG_HEAP_NEW(&self->heap, edge, 2 * recording->event_count);
    self->shares = TG_HEAP_NEW(&self->heap, double, recording->event_count);
    if (!profile->parts || !recording->charts || !self->edges || !self->shares) return TG_NO_MEMORY;
    TG_TRY(choose_steps(self));
    const tg_traced *next = recording->events;
    for (int32_t step = 0; step < recording->step_count; step++) TG_TRY(measure_step(self, step, &next));
    even_out_ranks(self);
    settle_costs(self);
    recording->worker_busy_share /= profile->step_seconds - profile->data_seconds - profile->host_seconds;
    /* The copies at a link's ends are in the actions, which leaves the delay between them. */
    double delay = tg_median(self->delays.items, self->delays.count);
    for (int32_t l = 0; l < profile->layer_count; l++) profile->layers[l].link = delay;
    return TG_OK;
}

tg_status tg_profile_measure(tg_profile *profile) {
    meter self = {.profile = profile};
    tg_status status = measure(&self);
    tg_free(self.delays.items);
    tg_heap_release(&self.heap);
    return status;
}
