# Made up for the example, not trained.
tree:
  field: airquality_raw
  threshold: 30
  at_most:
    field: dust
    threshold: 600
    at_most: {field: humidity, threshold: 55, at_most: Excellent, above: VeryGood}
    above: Good
  above: {field: dust, threshold: 2000, at_most: Average, above: Bad}
