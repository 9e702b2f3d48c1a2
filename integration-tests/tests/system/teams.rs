//! Teams that share a fleet and its nodes.

use std::{fs, os::unix::fs::PermissionsExt};

use serde_json::{Value, json};

use crate::harness::{
    Answer, Process, Workspace, chain, counts_pipeline, eventually, fleet::Fleet, machine, program, readings,
    skip,
};

fn client(fleet: &Fleet, role: &str, name: &str) -> Workspace {
    Workspace { identity: Some(fleet.issue(role, name)), ..fleet.workspace.clone() }
}

/// Writes a file where a team's pipelines find it.
pub fn provide(fleet: &Fleet, team: &str, name: &str, text: &str) {
    fs::create_dir_all(fleet.path(&format!("teams/{team}"))).unwrap();
    fs::set_permissions(fleet.path(&format!("teams/{team}")), fs::Permissions::from_mode(0o777)).unwrap();
    fleet.write(&format!("teams/{team}/{name}"), text);
}

fn names(list: &Value, key: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|own| own[key].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_team_has_its_own_pipelines_files_quota_and_record() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    fleet.use_tls();
    fleet.start_all();
    let [a, b] = ["a", "b"].map(|team| {
        provide(&fleet, team, "in.jsonl", &readings(100, 10));
        client(&fleet, &format!("admin --team {team}"), &format!("{team}-admin"))
    });
    fleet.write("in.jsonl", &readings(100, 10));
    fleet.apply(&counts_pipeline("old", "follow: true")).ok();
    fleet.weir(&["team", "quota", "a", "300m"]).ok();
    for name in ["a1", "a2"] {
        a.apply(&(counts_pipeline(name, "follow: true") + "cpu_limit: {min: 250m}")).ok();
    }
    b.apply(&counts_pipeline("b1", "follow: true")).ok();
    ["old.jsonl", "teams/a/a1.jsonl", "teams/b/b1.jsonl"]
        .into_iter()
        .for_each(|name| fleet.wait_for_lines(name, 100));
    assert_eq!(names(&fleet.weir(&["status"]).ok()["pipelines"], "team"), ["a", "a", "b", "default"]);
    assert_eq!(names(&a.weir(&["status"]).ok()["pipelines"], "name"), ["a1", "a2"]);
    let has_limits = |limit: u32| {
        let own = a.weir(&["status"]).ok()["pipelines"].as_array()?.clone();
        own.iter()
            .flat_map(|own| own["workers"].as_array().unwrap())
            .all(|own| own["limit_millicores"] == limit)
            .then_some(())
    };
    eventually("the two share the quota", || has_limits(150));
    fleet.weir(&["team", "quota", "a", "400m"]).ok();
    eventually("they share the new one", || has_limits(200));

    b.apply(&counts_pipeline("a1", "")).fails(1, "is taken");
    b.apply(&(counts_pipeline("b2", "") + "team: a")).fails(1, "the team `a`");
    for path in ["../a/a1.jsonl", "../../old.jsonl"] {
        b.apply(&counts_pipeline("b2", "").replace("in.jsonl", path)).fails(2, "outside the paths");
    }
    fleet
        .apply(&counts_pipeline("spy", "").replace("in.jsonl", "teams/a/a1.jsonl"))
        .fails(2, "another team's");
    let mistyped = b.weir(&["delete", "a3"]);
    assert!(mistyped.code == 2 && !mistyped.stderr.contains("a1"), "{}", mistyped.stderr);
    fs::create_dir(b.path("own")).unwrap();
    b.write("own/b3.yaml", &counts_pipeline("b3", "follow: true"));
    b.weir(&["apply", "--prune", b.path("own").to_str().unwrap()]).ok();
    assert_eq!(names(&fleet.weir(&["status"]).ok()["pipelines"], "name"), ["a1", "a2", "b3", "old"]);

    // A pipeline that is given to a team keeps its state, and its earlier revisions stay the old team's.
    fleet.apply(&(counts_pipeline("old", "follow: true") + "team: b")).ok();
    assert_eq!(b.weir(&["state", "old/count", "--key", "s0"]).code, 0);
    b.weir(&["rollback", "old", "--to", "1"]).fails(1, "the team `default`");
    let record = |who: &Workspace| {
        let line = |own: &Value| {
            ["who", "action", "subject", "outcome"].map(|key| own[key].as_str().unwrap()).join(" ")
        };
        who.weir(&["audit"]).ok()["entries"].as_array().unwrap().iter().map(line).collect::<Vec<_>>()
    };
    assert_eq!(
        record(&a),
        ["ops team quota a done", "a-admin apply a1 done", "a-admin apply a2 done", "ops team quota a done"]
    );
    assert!(
        ["b-admin apply b1 done", "b-admin rollback old failed", "ops apply old done"]
            .iter()
            .all(|line| record(&fleet).contains(&line.to_string()))
    );
}

#[test]
fn a_role_that_is_limited_to_sites_keeps_its_pipelines_there() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    fleet.use_tls();
    fleet.start_all();
    fleet.declare_shops();
    fleet.write("in.jsonl", &readings(100, 10));
    fleet.apply(&counts_pipeline("wide", "")).ok();
    let shops = client(&fleet, "admin --sites kind=shop", "shops");
    shops.apply(&counts_pipeline("p", "")).fails(2, "kind=shop");
    shops.apply(&counts_pipeline("p", "").replace("cloud-1", "edge-2")).ok();
    let status = shops.weir(&["status"]).ok();
    assert_eq!(
        [names(&status["nodes"], "name"), names(&status["pipelines"], "name")].concat(),
        ["edge-1", "edge-2", "p"]
    );
    shops.weir(&["migrate", "p/count", "--to", "cloud-2"]).fails(1, "not at a site");
    fleet.weir(&["migrate", "p/count", "--to", "cloud-2"]).fails(1, "`within`");
    shops.weir(&["drain", "cloud-2"]).fails(1, "may not manage");
    shops.weir(&["node", "invite", "x", "--site", "hub"]).fails(1, "may not manage");
    shops
        .weir(&["node", "invite", "x", "--site", "hub", "--label", "kind=shop"])
        .fails(1, "labels that its site");
    shops.weir(&["migrate", "p/count", "--to", "cloud-3"]).fails(1, "not at a site");
    shops.weir(&["drain", "edge-2", "--undo"]).ok();
    shops.weir(&["token", "create", "wider", "--role", "viewer"]).fails(1, "no right that you lack");
}

#[test]
fn tokens_and_certificates_stop_working_when_they_expire_or_are_revoked_on_open_calls_too() {
    let _machine = machine();
    let mut fleet = Fleet::new();
    fleet.use_tls();
    fleet.start_all();
    fleet.write("in.jsonl", &readings(100, 10));
    let create = |name, valid_for| {
        fleet.weir(&["token", "create", name, "--role", "admin", "--valid-for", valid_for]).ok()["token"]
            .clone()
    };
    let (lasting, brief, authorities) =
        (create("deploy", "1h"), create("brief", "1s"), fleet.own("ca/ca.pem"));
    let with = |token: &Value, words: &[&str]| {
        let mut command = program("weir");
        command
            .args(words)
            .env("WEIR_SERVER", &fleet.server)
            .env("WEIR_TLS_CA", &authorities)
            .env("WEIR_TOKEN", token.as_str().unwrap());
        command
    };
    Answer::of(&mut with(
        &lasting,
        &["apply", &fleet.write("p.yaml", &counts_pipeline("p", "loop: true, rate: 10"))],
    ))
    .ok();
    Answer::of(&mut with(&lasting, &["token", "create", "next", "--role", "viewer"]))
        .fails(1, "may not make another");
    Answer::of(with(&lasting, &["status"]).env_remove("WEIR_TLS_CA")).fails(2, "only over TLS");
    eventually("the brief one has expired", || {
        Answer::of(&mut with(&brief, &["status"])).stderr.contains("has expired").then_some(())
    });
    assert_eq!(fleet.weir(&["audit", "p"]).ok()["entries"][0]["who"], "deploy");
    assert!(!fs::read(fleet.own("store/weir.db-wal")).unwrap().windows(5).any(|bytes| bytes == b"weir_"));

    let mut tail = Process::spawn(&mut with(&lasting, &["tail", "p/count"]));
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(tail.0.stdout.take().unwrap()));
    // This takes longer than a caller without a certificate or a token may stay.
    assert!(lines.nth(250).is_some());
    assert_eq!(names(&fleet.weir(&["token", "revoke", "deploy"]).ok()["revoked"], "name"), ["deploy"]);
    eventually("the open call has ended", || tail.0.try_wait().unwrap());

    let viewer = client(&fleet, "viewer", "looks");
    assert_eq!(
        viewer.weir(&["whoami"]).ok()["grants"],
        json!([{"role": "viewer", "teams": [], "sites": {}}])
    );
    fleet.weir(&["revoke", fleet.own("ca/looks").to_str().unwrap()]).ok();
    viewer.weir(&["status"]).fails(1, "revoked");
    for own in ["ca/ops", "ca/analyzer/cert.pem"] {
        fleet.weir(&["revoke", fleet.own(own).to_str().unwrap()]).fails(1, "depends on that key");
    }
    // A planner's key cannot pose as the analyzer, neither to start one nor to a client.
    let posing =
        program("weir").args(["analyzer", "--tls-dir"]).arg(fleet.own("ca/planner")).output().unwrap();
    assert!(String::from_utf8_lossy(&posing.stderr).contains("that of a planner"));
    fleet.client_of("planner").weir(&["status"]).fails(1, "not of an analyzer");
}

#[test]
fn a_program_that_runs_before_the_first_team_comes_loses_its_way_to_the_teams_files() {
    let _machine = machine();
    if !has_landlock() {
        return skip("it needs Linux 6.12 with Landlock");
    }
    let mut fleet = Fleet::new();
    fleet.add_flags("edge-1", "--allow-program sh");
    fleet.start_all();
    fleet.write("in.jsonl", &readings(10, 1));
    let teams = fleet.path("teams");
    let script = format!(
        "echo started; if mkdir {0}/planted; then rmdir {0}/planted; elif test -d {0}; then echo shut out; fi; exec sleep 600",
        teams.display()
    );
    let operators = [
        "in, kind: file-source, pin: edge-1, config: {path: in.jsonl}",
        &format!("early, kind: external, pin: edge-1, config: {{command: [sh, -c, '{script}']}}"),
        "out, kind: file-sink, pin: edge-1, config: {path: early.jsonl}",
    ];
    fleet.weir(&["apply", "--no-wait", &fleet.write("p.yaml", &chain("early", "", &operators))]).ok();
    eventually("it runs", || fleet.log("edge-1").contains("early: started").then_some(()));
    fleet.apply(&(counts_pipeline("p", "follow: true") + "team: a")).ok();
    eventually("it runs anew", || fleet.log("edge-1").contains("early: shut out").then_some(()));
    // Its wait for the program has not run out, which would have started the program again too.
    assert!(!fleet.log("edge-1").contains("did not listen"));
}

pub fn has_landlock() -> bool {
    let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    Vec::from_iter(release.split('.').take(2).map(|part| part.parse().unwrap_or(0))) >= vec![6, 12]
}

#[test]
fn a_program_reaches_no_other_pipeline_s_state_secrets_or_worker() {
    let _machine = machine();
    if !has_landlock() {
        return skip("it needs Linux 6.12 with Landlock");
    }
    let mut fleet = Fleet::new();
    fs::create_dir(fleet.own("secrets")).unwrap();
    fs::write(fleet.own("secrets/password"), "hunter2").unwrap();
    fleet
        .add_flags("edge-1", &format!("--allow-program sh --secret-path {}", fleet.own("secrets").display()));
    fleet.start_all();
    fleet.write("in.jsonl", &readings(100, 10));
    ["a", "b"].into_iter().for_each(|team| provide(&fleet, team, "in.jsonl", &readings(10, 1)));
    fs::create_dir(fleet.own("home")).unwrap();
    fs::set_permissions(fleet.own("home"), std::os::unix::fs::PermissionsExt::from_mode(0o777)).unwrap();
    fleet.apply(&counts_pipeline("victim", "follow: true")).ok();
    let (victim, state) = (
        fleet.workers("edge-1")[0],
        fleet.own("edge-1/snapshots").read_dir().unwrap().next().unwrap().unwrap().path(),
    );
    let file = eventually("it has a checkpoint", || {
        state.read_dir().unwrap().map(|own| own.unwrap().path()).find(|own| own.is_file())
    });
    let tries = [
        (format!("cat {}", file.display()), [false; 2]),
        (format!("touch {}/planted", state.display()), [false; 2]),
        (format!("cat {}", fleet.own("secrets/password").display()), [false; 2]),
        (format!("cat /proc/{victim}/environ"), [false; 2]),
        (format!("kill -0 {victim}"), [false; 2]),
        (format!("cat {}", fleet.path("teams/b/in.jsonl").display()), [false; 2]),
        (format!("cat {}", fleet.path("teams/a/in.jsonl").display()), [false, true]),
        (format!("cat {}", fleet.path("in.jsonl").display()), [true, false]),
        (format!("echo >{}/planted", fleet.own("home").display()), [true, false]),
        ("touch own && cat own /etc/passwd && mktemp".to_owned(), [true; 2]),
    ];
    let script: String = tries
        .iter()
        .map(|(own, _)| format!("if ({own}) >/dev/null 2>&1; then printf y; else printf n; fi; "))
        .collect();
    for (index, team) in ["default", "a"].into_iter().enumerate() {
        let operators = [
            "in, kind: file-source, pin: edge-1, config: {path: in.jsonl}",
            &format!(
                "{team}, kind: external, pin: edge-1, config: {{command: [sh, -c, '{script}echo; exec sleep 60']}}"
            ),
            &format!("out, kind: file-sink, pin: edge-1, config: {{path: {team}.jsonl}}"),
        ];
        // The program never answers, so the pipeline is only stored.
        fleet
            .weir(&[
                "apply",
                "--no-wait",
                &fleet.write("p.yaml", &chain(team, &format!("team: {team}"), &operators)),
            ])
            .ok();
        let said = eventually("it has tried", || {
            fleet
                .log("edge-1")
                .lines()
                .find_map(|line| Some(line.strip_prefix(&format!("{team}: "))?.to_owned()))
        });
        assert_eq!(
            said,
            tries.iter().map(|(_, may)| if may[index] { 'y' } else { 'n' }).collect::<String>(),
            "{team}"
        );
    }
}
