//! Runs the commands of `docs/tutorial.md`. The comments after each block say what it must show.

use std::{
    io::{BufRead, BufReader},
    process::Command,
};

use crate::harness::{
    Process, Workspace, binary, eventually, free_port, has, machine, program_after, repository,
};

struct Step<'a> {
    script: &'a str,
    shows: Vec<&'a str>,
    soon_shows: Vec<&'a str>,
}

fn steps(page: &str) -> impl Iterator<Item = Step<'_>> {
    page.split("```sh\n").skip(1).map(|part| {
        let (script, rest) = part.split_once("\n```").unwrap();
        let comments =
            |start| rest.split(start).skip(1).map(|comment| comment.split(" -->").next().unwrap()).collect();
        Step { script, shows: comments("<!-- shows: "), soon_shows: comments("<!-- soon shows: ") }
    })
}

#[test]
fn the_tutorial_works_as_written() {
    let _machine = machine();
    if !has("curl") {
        return;
    }
    let (workspace, server) = (Workspace::new(), format!("127.0.0.1:{}", free_port()));
    assert!(
        Command::new("cp")
            .arg("-R")
            .arg(repository().join("examples"))
            .arg(workspace.path(""))
            .status()
            .unwrap()
            .success()
    );
    let path = format!("{}:{}", binary("weir").parent().unwrap().display(), std::env::var("PATH").unwrap());
    let shell = |script: &str| {
        let mut shell = program_after(&[], "bash".as_ref());
        shell.args(["-e", "-c", &script.replace("127.0.0.1:7700", &server)]).current_dir(workspace.path(""));
        shell.env("PATH", &path).env("WEIR_SERVER", &server).env("WEIR_LOG", "error").env("no_proxy", "*");
        shell
    };
    let page = std::fs::read_to_string(repository().join("docs/tutorial.md")).unwrap();
    let (mut up, mut id) = (None, String::new());
    for Step { script, shows, soon_shows } in steps(&page) {
        assert!(shows.len() + soon_shows.len() > 0, "nothing is expected of {script}");
        if script.lines().last().unwrap().starts_with("weir up") {
            let process = up.insert(Process::spawn(&mut shell(
                &script.replace("weir up", &format!("exec weir up --listen {server}")),
            )));
            let lines = BufReader::new(process.0.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
            let printed: String = lines.take_while(|line| !line.contains("Ctrl-C")).collect();
            assert!(
                shows
                    .iter()
                    .chain(&soon_shows)
                    .all(|words| printed.contains(&words.replace("127.0.0.1:7700", &server))),
                "{printed}"
            );
            continue;
        }
        let printed = eventually(&format!("`{script}` shows {soon_shows:?}"), || {
            let output = shell(&script.replace(" ID", &format!(" {id}"))).output().unwrap();
            let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            assert!(output.status.success() || !soon_shows.is_empty(), "{script}\n{printed}");
            (output.status.success() && soon_shows.iter().all(|words| printed.contains(words)))
                .then_some(printed)
        });
        assert!(shows.iter().all(|words| printed.contains(words)), "{script}\n{shows:?}\n{printed}");
        let last_id = printed
            .lines()
            .filter_map(|line| line.strip_prefix('#')?.split(' ').next()?.parse::<u64>().ok())
            .next_back();
        id = last_id.map_or(id, |last| last.to_string());
    }
    assert!(up.is_some() && !id.is_empty());
}
