//! Links that a test can cut. A cut link is silent, as when packets are discarded: nothing passes, not
//! even the end of a connection, and nobody is told.

use std::{
    collections::BTreeSet,
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    sync::{Arc, Condvar, Mutex},
    thread,
};

/// Stands for the analyzer at one end of a link.
pub const CONTROL: &str = "analyzer";

type Direction = (String, String);

/// The directions that are cut.
#[derive(Clone, Default)]
pub struct Wan(Arc<(Mutex<BTreeSet<Direction>>, Condvar)>);

/// A caller's name, and the name and address of whom it calls.
type Call = [String; 3];

impl Wan {
    pub fn hold(&self, from: &str, to: &str) {
        self.0.0.lock().unwrap().insert((from.into(), to.into()));
    }

    pub fn cut(&self, ones: &[&str], others: &[&str]) {
        for (one, other) in ones.iter().flat_map(|one| others.iter().map(move |other| (one, other))) {
            self.hold(one, other);
            self.hold(other, one);
        }
    }

    /// Opens one direction, and at the same moment holds another.
    pub fn mend(&self, from: &str, to: &str, instead: (&str, &str)) {
        self.hold(instead.0, instead.1);
        self.0.0.lock().unwrap().remove(&(from.into(), to.into()));
        self.0.1.notify_all();
    }

    /// Mends the links of one node, or with `None` all.
    pub fn heal(&self, node: Option<&str>) {
        self.0.0.lock().unwrap().retain(|(from, to)| node.is_some_and(|node| node != from && node != to));
        self.0.1.notify_all();
    }

    /// The address at which a node reaches the analyzer.
    pub fn relay(&self, node: &str, analyzer: &str) -> String {
        let call = [node, CONTROL, analyzer].map(str::to_owned);
        self.listen(move |_| Some(call.clone()))
    }

    /// The address for agents' `--peer-proxy`.
    pub fn proxy(&self) -> String {
        self.listen(|caller| {
            let mut head = Vec::new();
            while !head.ends_with(b"\r\n\r\n") {
                let mut byte = [0];
                caller.read_exact(&mut byte).ok()?;
                head.extend(byte);
            }
            caller.write_all(b"HTTP/1.1 200 OK\r\n\r\n").ok()?;
            let head = String::from_utf8(head).ok()?;
            let header = |name| head.lines().find_map(|line| Some(line.strip_prefix(name)?.to_owned()));
            Some([header("Weir-From: ")?, header("Weir-To: ")?, header("Host: ")?])
        })
    }

    fn listen(&self, greet: impl Fn(&mut TcpStream) -> Option<Call> + Clone + Send + 'static) -> String {
        let (listener, wan) = (TcpListener::bind("127.0.0.1:0").unwrap(), self.clone());
        let address = listener.local_addr().unwrap().to_string();
        thread::spawn(move || {
            for mut caller in listener.incoming().flatten() {
                let (wan, greet) = (wan.clone(), greet.clone());
                thread::spawn(move || {
                    let [from, to, address] = greet(&mut caller)?;
                    wan.pass(&from, &to);
                    let called = TcpStream::connect(address).ok()?;
                    thread::scope(|scope| {
                        scope.spawn(|| wan.carry((&from, &caller), (&to, &called)));
                        wan.carry((&to, &called), (&from, &caller));
                    });
                    Some(())
                });
            }
        });
        address
    }

    fn pass(&self, from: &str, to: &str) {
        let direction = (from.to_owned(), to.to_owned());
        drop(self.0.1.wait_while(self.0.0.lock().unwrap(), |cut| cut.contains(&direction)));
    }

    fn carry(&self, (from, mut input): (&str, &TcpStream), (to, mut output): (&str, &TcpStream)) {
        let (mut buffer, _) = (vec![0; 1 << 16], output.set_nodelay(true));
        loop {
            let read = input.read(&mut buffer).unwrap_or_default();
            self.pass(from, to);
            if read == 0 || output.write_all(&buffer[..read]).is_err() {
                return drop(output.shutdown(Shutdown::Both));
            }
        }
    }
}
