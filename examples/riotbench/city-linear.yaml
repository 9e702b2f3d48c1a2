# Made up for the example, not trained.
intercept: 14
coefficients: {temperature: 0.3, humidity: -0.02, light: 0.002, dust: 0.004}
