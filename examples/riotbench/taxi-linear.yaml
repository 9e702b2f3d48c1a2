# Made up for the example, not trained.
intercept: 3.5
coefficients: {trip_distance: 2.2, trip_time_in_secs: 0.003}
