//! A service manager may signal every process of the agent at once. That must lose nothing, so to a worker a
//! signal looks like the end of what its agent sends.

use std::{
    io::{self, Read},
    os::unix::net::UnixStream,
};

use rustix::event::{PollFd, PollFlags, poll};
use signal_hook::{
    consts::{SIGINT, SIGTERM},
    low_level::pipe,
};

pub struct UntilSignalled {
    socket: UnixStream,
    signals: UnixStream,
}

impl UntilSignalled {
    pub fn new(socket: UnixStream) -> io::Result<UntilSignalled> {
        let (signals, handlers_end) = UnixStream::pair()?;
        pipe::register(SIGTERM, handlers_end.try_clone()?)?;
        pipe::register(SIGINT, handlers_end)?;
        Ok(UntilSignalled { socket, signals })
    }
}

impl Read for UntilSignalled {
    /// What the agent has sent already comes before the signal, since it may say how to stop.
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut ready = [&self.socket, &self.signals].map(|end| PollFd::new(end, PollFlags::IN));
        poll(&mut ready, None)?;
        if !ready[1].revents().is_empty() {
            self.socket.shutdown(std::net::Shutdown::Read)?;
        }
        self.socket.read(buffer)
    }
}
