# Model-written problems that ask for a worked solution.
built_in: [math]
