//! A fleet whose agents all come in with tokens.

use std::ops::{Deref, DerefMut};

use serde_json::Value;

use super::{
    eventually,
    fleet::{Fleet, SERVICES},
};

pub struct Enrolled(Fleet);

impl Enrolled {
    /// With its services running, and no node yet.
    pub fn new(analyzer_flags: &str) -> Enrolled {
        let mut fleet = Fleet::new();
        fleet.use_tls();
        fleet.add_flags("analyzer", &format!("--ca-dir {} {analyzer_flags}", fleet.own("ca").display()));
        SERVICES.into_iter().for_each(|name| fleet.start(name));
        Enrolled(fleet)
    }

    pub fn invite(&self, node: &str, flags: &str) -> String {
        let arguments = ["node", "invite", node].into_iter().chain(flags.split_whitespace());
        self.weir(&arguments.collect::<Vec<_>>()).ok()["token"].as_str().unwrap().to_owned()
    }

    /// `machine` names the process and its data directory. It knows only the analyzer's address and the token.
    pub fn prepare(&mut self, machine: &str, token: &str) {
        let command = format!(
            "agent --analyzer {} --join {token} --data-dir {machine} --listen 127.0.0.1:0 --report-interval 250ms --allow-path {}",
            self.server,
            self.directory.path().display()
        );
        self.commands.insert(machine.to_owned(), (Vec::new(), command));
    }

    pub fn join(&mut self, node: &str, flags: &str) {
        let token = self.invite(node, flags);
        self.prepare(node, &token);
        self.start(node);
        self.wait_for_state(node, "ready");
    }

    /// That an agent which is prepared ends at once, and says these words.
    #[track_caller]
    pub fn assert_refused(&self, machine: &str, words: &str) {
        let output = self.command(machine).output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(words), "{said}");
    }

    pub fn node(&self, name: &str) -> Value {
        self.weir(&["node", "list", name]).ok()["nodes"][0].clone()
    }

    /// `STATE REVISION`, as in `current 2`.
    pub fn instance(&self, name: &str) -> String {
        let own = &self.weir(&["status", name]).json["rollouts"][0]["instances"][0];
        format!("{} {}", own["state"].as_str().unwrap_or("absent"), own["revision"])
    }

    #[track_caller]
    pub fn wait_for_instance(&self, name: &str, wanted: &str) {
        eventually(&format!("{name} is {wanted}"), || (self.instance(name) == wanted).then_some(()));
    }
}

impl Deref for Enrolled {
    type Target = Fleet;

    fn deref(&self) -> &Fleet {
        &self.0
    }
}

impl DerefMut for Enrolled {
    fn deref_mut(&mut self) -> &mut Fleet {
        &mut self.0
    }
}
