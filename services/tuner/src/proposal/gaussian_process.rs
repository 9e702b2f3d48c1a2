//! Gaussian-process regression with a zero mean, for any kernel.

use nalgebra::{Cholesky, DMatrix, DVector, Dyn};

pub(crate) struct GaussianProcess {
    factor: Cholesky<f64, Dyn>,
    /// The values, solved against the factor.
    whitened: DVector<f64>,
}

/// `squared_distance` is in length scales. A larger `shape` is nearer to the squared exponential.
pub(crate) fn rational_quadratic(squared_distance: f64, shape: f64) -> f64 {
    let base = 1.0 + squared_distance / (2.0 * shape);
    if shape == 1.0 { base.recip() } else { base.powf(-shape) }
}

impl GaussianProcess {
    /// `covariance` takes two samples' indices, and includes noise. `None` if it cannot be factored.
    pub fn fit(values: &[f64], covariance: impl Fn(usize, usize) -> f64) -> Option<GaussianProcess> {
        let lower = |row, column| if row >= column { covariance(row, column) } else { 0.0 };
        let factor = DMatrix::from_fn(values.len(), values.len(), lower).cholesky()?;
        let whitened = factor.l_dirty().solve_lower_triangular(&DVector::from_column_slice(values))?;
        Some(GaussianProcess { factor, whitened })
    }

    /// The logarithm of the marginal likelihood, less a constant.
    pub fn log_likelihood(&self) -> f64 {
        -0.5 * (self.whitened.norm_squared() + self.factor.ln_determinant())
    }

    /// The mean and the variance, without noise, of a point with this prior variance and this
    /// covariance with each sample.
    pub fn predict(&self, variance: f64, covariance: impl Fn(usize) -> f64) -> (f64, f64) {
        let mut reach = DVector::from_fn(self.whitened.len(), |sample, _| covariance(sample));
        self.factor.l_dirty().solve_lower_triangular_mut(&mut reach);
        (reach.dot(&self.whitened), (variance - reach.norm_squared()).max(0.0))
    }
}

/// Fits hyperparameters, each a whole number of steps within its bounds, by climbing from `start`
/// while `score` rises.
pub(crate) fn climb<const N: usize>(
    start: [i32; N],
    bounds: [(i32, i32); N],
    score: impl Fn([i32; N]) -> Option<f64>,
) -> [i32; N] {
    let score = |steps| score(steps).filter(|score: &f64| score.is_finite()).unwrap_or(f64::MIN);
    let (mut best, mut highest, mut rising) = (start, score(start), true);
    while std::mem::take(&mut rising) {
        for (axis, direction) in (0..N).flat_map(|axis| [(axis, 1), (axis, -1)]) {
            let mut next = best;
            next[axis] += direction;
            if (bounds[axis].0..=bounds[axis].1).contains(&next[axis])
                && let higher = score(next)
                && higher > highest
            {
                (best, highest, rising) = (next, higher, true);
            }
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_sample_gives_the_closed_form_and_none_the_prior() {
        let process = GaussianProcess::fit(&[3.0], |_, _| 5.0).unwrap();
        let (mean, variance) = process.predict(4.0, |_| 4.0 * rational_quadratic(2.0, 1.0));
        assert!((mean - 2.0 * 3.0 / 5.0).abs() < 1e-12 && (variance - (4.0 - 4.0 / 5.0)).abs() < 1e-12);
        assert!((process.log_likelihood() + 0.5 * (9.0 / 5.0 + 5f64.ln())).abs() < 1e-12);
        assert_eq!(GaussianProcess::fit(&[], |_, _| 1.0).unwrap().predict(4.0, |_| 1.0), (0.0, 4.0));
    }

    #[test]
    fn a_faster_wave_is_fitted_with_a_shorter_length_scale() {
        let fitted_length = |frequency: f64| {
            let values: Vec<f64> = (0..30).map(|x| (f64::from(x) * frequency).sin()).collect();
            let [steps] = climb([0], [(-8, 8)], |[steps]| {
                let distance = |a, b| (a as f64 - b as f64) / 2f64.powi(steps);
                let covariance =
                    |a, b| rational_quadratic(distance(a, b).powi(2), 2.0) + 0.01 * f64::from(a == b);
                Some(GaussianProcess::fit(&values, covariance)?.log_likelihood())
            });
            2f64.powi(steps)
        };
        assert!(fitted_length(0.1) >= 4.0 * fitted_length(0.8));
    }
}
