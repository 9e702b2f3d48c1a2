//! What passes between the agent and one worker or one link: bounded queues, and the output that users watch.

pub mod queue;
pub mod watch;
