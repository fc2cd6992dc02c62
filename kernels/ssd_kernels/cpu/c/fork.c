// Each row's best tokens, and the likeliest outcomes of a round, for which a request merges its rows' lists.
#include "exponential.h"
#include "sampling.h"
#include "team.h"

typedef struct {
    BatchLayout layout;
    const float *scores;
    i64 stride, vocabulary;
    int32_t *tokens;
    float *logprobs;
    i64 count;
} TopTokens;

static void top_of_row(const void *job, i64 row, void *own) {
    const TopTokens *a = job;
    if (is_padding(&a->layout, row)) return;
    const float *line = a->scores + row * a->stride;
    ScoredToken *best = own;
    list_best(line, a->vocabulary, -1, best, a->count);
    const double top = best->score, log_sum = log(exponential_sum(line, a->vocabulary, top, 1, NULL));
    for (i64 i = 0; i < a->count; i++) {
        a->tokens[row * a->count + i] = best[i].token;
        a->logprobs[row * a->count + i] = best[i].score > -INFINITY ? best[i].score - top - log_sum : -INFINITY;
    }
}

EXPORT_OP(top_tokens, TopTokens) {
    if (team->reserve(team, 0, a->count * sizeof(ScoredToken))) return NO_MEMORY;
    team->run(team, top_of_row, a, a->layout.count, a->layout.count * a->vocabulary);
    return 0;
}

typedef struct {
    BatchLayout layout;
    const float *scores;
    i64 stride, vocabulary;
    const int32_t *tokens, *counts;
    double sharpness;
    int32_t *guesses, *positions;
    i64 budget;
} Fork;

// A token's log probability is its score times the sharpness, plus `shift`.
typedef struct {
    double shift, drafted_logprob;
    i64 count, taken;
    ScoredToken best[];  // the best first
} Shortlist;

typedef struct {
    const Fork *a;
    char *lists;
} ForkJob;

INLINE i64 list_bytes(const Fork *a) { return round_up(sizeof(Shortlist) + a->budget * sizeof(ScoredToken), LINE); }
INLINE Shortlist *list_of(const ForkJob *job, i64 row) { return (Shortlist *)(job->lists + row * list_bytes(job->a)); }

static void fill_shortlist(const void *shared, i64 row, void *own) {
    const Fork *a = ((const ForkJob *)shared)->a;
    if (is_padding(&a->layout, row)) return;
    const float *line = a->scores + row * a->stride;
    const i64 depth = row % a->layout.width, drafted = depth + 1 < a->layout.width ? a->tokens[row + 1] : -1;
    Shortlist *list = list_of(shared, row);
    *list = (Shortlist){.count = a->counts ? least(a->counts[depth], a->budget) : a->budget};
    list_best(line, a->vocabulary, drafted, list->best, list->count);
    if (a->counts) return;
    const float top = line_max(line, a->vocabulary);
    list->shift = -top * a->sharpness - log(exponential_sum(line, a->vocabulary, top, a->sharpness, NULL));
    const int in_vocabulary = drafted >= 0 && drafted < a->vocabulary;
    list->drafted_logprob = in_vocabulary ? line[drafted] * a->sharpness + list->shift : -INFINITY;
}

// The depth whose next token is the likeliest outcome, or -1 if none is left.
static i64 likeliest(const ForkJob *job, i64 first_row) {
    double reach = 0, best = -INFINITY;
    i64 winner = -1;
    for (i64 depth = 0; depth < job->a->layout.width; depth++) {
        const Shortlist *list = list_of(job, first_row + depth);
        if (list->taken < list->count) {
            double logprob = list->best[list->taken].score * job->a->sharpness + list->shift + reach;
            if (logprob > best) best = logprob, winner = depth;
        }
        reach += list->drafted_logprob;
    }
    return winner;
}

EXPORT_OP(fork_outcomes, Fork) {
    if (team->reserve(team, a->layout.count * list_bytes(a), 0)) return NO_MEMORY;
    const ForkJob job = {a, team->shared};
    team->run(team, fill_shortlist, &job, a->layout.count, a->layout.count * a->vocabulary);
    for (i64 first = 0, place = 0; first < a->layout.count; first += a->layout.width)
        for (i64 end = place + a->budget; place < end; place++) {
            i64 depth = is_padding(&a->layout, first) ? -1 : likeliest(&job, first);
            Shortlist *list = depth < 0 ? NULL : list_of(&job, first + depth);
            a->guesses[place] = list ? list->best[list->taken++].token : 0;
            a->positions[place] = list ? position_of(&a->layout, first) + depth + 1 : -1;
        }
    return 0;
}
