//! Runs the commands of the tutorial and of the how-to guides, and checks the rest of the manual against the code.
//!
//! The comments after a block of commands say what it must show. A block after `<!-- file: NAME -->` is that file.

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::Command,
};

use crate::harness::{
    Process, Workspace, binary, eventually, free_port, has, machine, program_after, repository, weir,
};

struct Step<'a> {
    /// These files are written first. Each is a name and a text.
    files: Vec<(&'a str, &'a str)>,
    script: &'a str,
    shows: Vec<&'a str>,
    soon_shows: Vec<&'a str>,
}

fn steps(page: &str) -> impl Iterator<Item = Step<'_>> {
    page.split("```sh\n").zip(page.split("```sh\n").skip(1)).map(|(before, part)| {
        let files = before.split("<!-- file: ").skip(1).map(|file| {
            let (name, rest) = file.split_once(" -->\n```").unwrap();
            (name, rest.split_once('\n').unwrap().1.split("```").next().unwrap())
        });
        let (script, rest) = part.split_once("\n```").unwrap();
        let comments =
            |start| rest.split(start).skip(1).map(|comment| comment.split(" -->").next().unwrap()).collect();
        Step {
            files: files.collect(),
            script,
            shows: comments("<!-- shows: "),
            soon_shows: comments("<!-- soon shows: "),
        }
    })
}

fn follow(page: &Path) {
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
    let page = std::fs::read_to_string(page).unwrap();
    assert!(steps(&page).count() > 0);
    let (mut up, mut id) = (None, String::new());
    for Step { files, script, shows, soon_shows } in steps(&page) {
        files.into_iter().for_each(|(name, text)| _ = workspace.write(name, text));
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
        let mut last = String::new();
        let printed = eventually(&format!("`{script}` shows {soon_shows:?}"), || {
            let output = shell(&script.replace(" ID", &format!(" {id}"))).output().unwrap();
            let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            assert!(output.status.success() || !soon_shows.is_empty(), "{script}\n{printed}");
            if last != printed {
                eprintln!("{printed}");
                last.clone_from(&printed);
            }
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
}

#[test]
fn the_tutorial_works_as_written() {
    let _machine = machine();
    follow(&repository().join("docs/tutorial.md"));
}

fn pages_in(folder: &str) -> Vec<PathBuf> {
    let files = repository().join(folder).read_dir().unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| path.extension().is_some_and(|end| end == "md")).collect()
}

#[test]
fn each_how_to_guide_works_as_written() {
    let _machine = machine();
    if has("python3") {
        pages_in("docs/how-to").iter().for_each(|page| follow(page));
    }
}

#[test]
fn the_reference_is_what_the_code_generates() {
    let written = Workspace::new();
    weir(&["reference", written.path("").to_str().unwrap()]).ok();
    for name in ["operators.md", "cli.md", "api.md"] {
        let stored = std::fs::read_to_string(repository().join("docs/reference").join(name)).unwrap();
        assert!(stored == written.read(name), "{name} is out of date; run `weir reference docs/reference`");
    }
}

#[test]
fn every_link_in_the_manual_leads_somewhere() {
    let anchor = |line: &str| {
        let title = line.strip_prefix('#')?.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        Some(title.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), ""))
    };
    let folders = ["", "docs", "docs/how-to", "docs/reference", "clients/python", "examples/riotbench"];
    let mut broken = Vec::new();
    for page in folders.into_iter().flat_map(pages_in) {
        let text = std::fs::read_to_string(&page).unwrap();
        let prose = text.split("```").step_by(2).flat_map(|prose| prose.split("](").skip(1));
        for link in prose.filter_map(|rest| rest.split(')').next()).filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.parent().unwrap().join(file) };
            let has_heading = || {
                std::fs::read_to_string(&target).unwrap().lines().filter_map(anchor).any(|own| own == heading)
            };
            broken.extend(
                (!target.exists() || !(heading.is_empty() || has_heading()))
                    .then(|| format!("{}: {link}", page.display())),
            );
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
