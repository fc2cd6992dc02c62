"""One prompt in AR, SD and SSD: each is run alone, and all are replayed together."""
