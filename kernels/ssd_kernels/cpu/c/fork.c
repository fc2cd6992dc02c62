// Guesses the outcomes of a round: each row offers its best tokens, and a request keeps the best offers.
#include "choices.h"
#include "exponential.h"
#include "team.h"

typedef struct {
    Rows rows;
    const float *scores;
    i64 stride, vocabulary;
    const int32_t *tokens, *counts;
    double sharpness;
    int32_t *guesses, *positions;
    i64 budget;
} Fork;

// A token's log probability is its score times the sharpness, plus `shift`.
typedef struct {
    double shift, stays;  // stays: the log probability of the drafted token
    i64 count, taken;
    Candidate best[];  // the best first
} Offer;

typedef struct {
    const Fork *a;
    char *offers;
} Market;

INLINE i64 offer_bytes(const Fork *a) { return round_up(sizeof(Offer) + a->budget * sizeof(Candidate), LINE); }
INLINE Offer *offer_of(const Market *market, i64 row) { return (Offer *)(market->offers + row * offer_bytes(market->a)); }

static void make_offer(const void *shared, i64 row, void *own) {
    const Fork *a = ((const Market *)shared)->a;
    if (is_padding(&a->rows, row)) return;
    const float *line = a->scores + row * a->stride;
    const i64 depth = row % a->rows.width, drafted = depth + 1 < a->rows.width ? a->tokens[row + 1] : -1;
    Offer *offer = offer_of(shared, row);
    *offer = (Offer){.count = a->counts ? least(a->counts[depth], a->budget) : a->budget};
    select_best(line, a->vocabulary, drafted, offer->best, offer->count);
    for (i64 size = offer->count - 1; size > 0; size--) {
        Candidate worst = offer->best[0];
        replace_worst(offer->best, size, offer->best[size]);
        offer->best[size] = worst;
    }
    if (a->counts) return;
    const float top = line_max(line, a->vocabulary);
    offer->shift = -top * a->sharpness - log(exponential_sum(line, a->vocabulary, top, a->sharpness, NULL));
    offer->stays = drafted < 0 || drafted >= a->vocabulary ? -INFINITY : line[drafted] * a->sharpness + offer->shift;
}

// The depth whose next offer is the likeliest outcome, or -1 if none is left.
static i64 likeliest(const Market *market, i64 first_row) {
    double reach = 0, best = -INFINITY;
    i64 winner = -1;
    for (i64 depth = 0; depth < market->a->rows.width; depth++) {
        const Offer *offer = offer_of(market, first_row + depth);
        if (offer->taken < offer->count) {
            double odds = offer->best[offer->taken].score * market->a->sharpness + offer->shift + reach;
            if (odds > best) best = odds, winner = depth;
        }
        reach += offer->stays;
    }
    return winner;
}

EXPORT_OP(fork_outcomes, Fork) {
    if (team->reserve(team, a->rows.count * offer_bytes(a), 0)) return NO_MEMORY;
    const Market market = {a, team->shared};
    team->run(team, make_offer, &market, a->rows.count, a->rows.count * a->vocabulary);
    for (i64 first = 0, place = 0; first < a->rows.count; first += a->rows.width)
        for (i64 end = place + a->budget; place < end; place++) {
            i64 depth = is_padding(&a->rows, first) ? -1 : likeliest(&market, first);
            Offer *offer = depth < 0 ? NULL : offer_of(&market, first + depth);
            a->guesses[place] = offer ? offer->best[offer->taken++].token : 0;
            a->positions[place] = offer ? position_of(&a->rows, first) + depth + 1 : -1;
        }
    return 0;
}
