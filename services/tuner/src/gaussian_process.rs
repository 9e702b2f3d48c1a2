//! Gaussian-process regression with a rational quadratic kernel and a zero mean.

use nalgebra::{Cholesky, DMatrix, DVector, Dyn};

/// Coordinates are in length scales.
pub(crate) type Point = [f64; 2];

pub(crate) struct GaussianProcess {
    points: Vec<Point>,
    signal_variance: f64,
    factor: Cholesky<f64, Dyn>,
    weights: DVector<f64>,
}

/// With its shape parameter at 1.
fn correlation(a: &Point, b: &Point) -> f64 {
    1.0 / (1.0 + ((a[0] - b[0]).powi(2) + (a[1] - b[1]).powi(2)) / 2.0)
}

impl GaussianProcess {
    /// `signal` and `noise` are standard deviations. `None` if the covariance cannot be factored.
    pub fn fit(samples: &[(Point, f64)], signal: f64, noise: f64) -> Option<GaussianProcess> {
        let (points, values): (Vec<Point>, Vec<f64>) = samples.iter().copied().unzip();
        let signal_variance = signal * signal;
        let covariance = DMatrix::from_fn(points.len(), points.len(), |row, column| {
            let own_noise = if row == column { noise * noise } else { 0.0 };
            signal_variance * correlation(&points[row], &points[column]) + own_noise
        });
        let factor = covariance.cholesky()?;
        let weights = factor.solve(&DVector::from_vec(values));
        Some(GaussianProcess { points, signal_variance, factor, weights })
    }

    /// The mean and the standard deviation of the function, without noise.
    pub fn predict(&self, at: &Point) -> (f64, f64) {
        let covariances = self.points.iter().map(|point| self.signal_variance * correlation(point, at));
        let covariances = DVector::from_iterator(self.points.len(), covariances);
        let explained = covariances.dot(&self.factor.solve(&covariances));
        (covariances.dot(&self.weights), (self.signal_variance - explained).max(0.0).sqrt())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_sample_gives_the_closed_form() {
        let process = GaussianProcess::fit(&[([0.0, 0.0], 3.0)], 2.0, 1.0).unwrap();
        // At a squared distance of 2 the covariance is 2, and the sample's variance is 5.
        let (mean, deviation) = process.predict(&[1.0, 1.0]);
        assert!((mean - 2.0 * 3.0 / 5.0).abs() < 1e-12);
        assert!((deviation.powi(2) - (4.0 - 4.0 / 5.0)).abs() < 1e-12);
    }

    #[test]
    fn no_sample_gives_the_prior() {
        assert_eq!(GaussianProcess::fit(&[], 2.0, 1.0).unwrap().predict(&[0.0, 0.0]), (0.0, 2.0));
    }
}
