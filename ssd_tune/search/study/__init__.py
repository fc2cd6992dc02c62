"""The stored trials: their Optuna studies, and the file or database that holds them."""
