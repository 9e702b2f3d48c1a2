//! Work that waits on sockets, beside the operators' threads. A worker that has none starts no runtime.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
use tokio::{runtime::Runtime, task::JoinHandle};
use weir_mesh::Shutdown;

use super::Condition;

const STOP_WAIT: Duration = Duration::from_secs(2);
/// An operator waits this long for its job's first report, so that `apply` returns with subscriptions in
/// place or with the reason why they are not.
const FIRST_WORD_WAIT: Duration = Duration::from_secs(3);

pub fn runtime() -> anyhow::Result<&'static Runtime> {
    static RUNTIME: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
        tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .thread_name("network")
            .enable_all()
            .build()
    });
    RUNTIME.as_ref().map_err(|error| anyhow::anyhow!("cannot start a thread: {error}"))
}

/// A job is a background task. Dropping it stops the task and waits for it to end.
pub struct Job {
    stop: Shutdown,
    task: JoinHandle<()>,
    runtime: &'static Runtime,
}

impl Job {
    pub fn start<F: Future<Output = ()> + Send + 'static>(
        work: impl FnOnce(Shutdown) -> F,
    ) -> anyhow::Result<Job> {
        let (runtime, stop) = (runtime()?, Shutdown::new());
        Ok(Job { task: runtime.spawn(work(stop.clone())), stop, runtime })
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.stop.cancel();
        self.runtime.block_on(async {
            if tokio::time::timeout(STOP_WAIT, &mut self.task).await.is_err() {
                self.task.abort();
                let _ = (&mut self.task).await;
            }
        });
    }
}

/// Through its status, a job wakes its operator and tells it how it is doing.
pub struct JobStatus {
    pub wake: Arc<dyn Fn() + Send + Sync>,
    condition: Mutex<Option<Condition>>,
    told: Condvar,
    /// This holds how many events are known to be lost, and why, until the operator reports it.
    pub loss: Mutex<Option<(u64, String)>>,
}

impl JobStatus {
    pub fn new(wake: Arc<dyn Fn() + Send + Sync>) -> JobStatus {
        JobStatus { wake, condition: Mutex::default(), told: Condvar::new(), loss: Mutex::default() }
    }

    pub fn loss(&self, events: u64, reason: String) {
        let mut loss = self.loss.lock();
        *loss = Some((events + loss.as_ref().map_or(0, |(earlier, _)| *earlier), reason));
        (self.wake)();
    }

    pub fn tell(&self, condition: Condition) {
        if self.condition.lock().replace(condition.clone()) != Some(condition) {
            self.told.notify_all();
            (self.wake)();
        }
    }

    pub fn all_is_well(&self) {
        self.tell(Condition::default());
    }

    pub fn trouble(&self, trouble: String) {
        self.tell(Condition { trouble, ..Condition::default() });
    }

    pub fn condition(&self) -> Condition {
        let unknown = || Condition { trouble: "it is still connecting".to_owned(), ..Condition::default() };
        self.condition.lock().clone().unwrap_or_else(unknown)
    }

    pub fn wait_for_first_word(&self) {
        self.told.wait_while_for(
            &mut self.condition.lock(),
            |condition| condition.is_none(),
            FIRST_WORD_WAIT,
        );
    }
}
