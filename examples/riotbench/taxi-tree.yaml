# Made up for the example, not trained.
tree:
  field: fare_amount
  threshold: 10
  at_most: Bad
  above: {field: trip_time_in_secs, threshold: 900, at_most: VeryGood, above: Good}
