//! Keeps the writes that the store has refused, and that may not be given up.

use parking_lot::Mutex;
use tokio::task::block_in_place;
use tonic::Status;

use super::database::is_store_failure;

type Write<T> = Box<dyn FnMut(&T) -> Result<(), Status> + Send>;

/// The oldest write comes first. Each ends a change that was begun, so there are few.
pub struct Retries<T>(Mutex<Vec<Write<T>>>);

impl<T> Default for Retries<T> {
    fn default() -> Retries<T> {
        Retries(Mutex::default())
    }
}

impl<T> Retries<T> {
    /// Makes a write now, and keeps it if the store fails.
    pub fn insist<V>(
        &self,
        target: &T,
        mut write: impl FnMut(&T) -> Result<V, Status> + Send + 'static,
    ) -> Result<V, Status> {
        let outcome = write(target);
        if outcome.as_ref().is_err_and(is_store_failure) {
            self.0.lock().push(Box::new(move |target| write(target).map(drop)));
        }
        outcome
    }

    /// Makes the kept writes in order, until the store fails again.
    pub fn run(&self, target: &T) {
        let mut store_works = true;
        block_in_place(|| {
            self.0.lock().retain_mut(|write| {
                store_works = store_works && !write(target).is_err_and(|status| is_store_failure(&status));
                !store_works
            })
        });
    }
}
