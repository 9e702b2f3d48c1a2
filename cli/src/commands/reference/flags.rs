//! Writes the reference of the commands from their definitions.

use std::collections::BTreeMap;

use clap::{Arg, Command};

use super::cell;

/// A flag that this many commands have is described once.
const COMMON: usize = 10;

fn name(flag: &Arg) -> String {
    let value =
        flag.get_value_names().map_or_else(|| flag.get_id().as_str().to_uppercase(), |names| names.join(" "));
    let short = flag.get_short().map(|short| format!("-{short}, ")).unwrap_or_default();
    match flag.get_long() {
        Some(long) if flag.get_action().takes_values() => format!("`{short}--{long} {value}`"),
        Some(long) => format!("`{short}--{long}`"),
        None => format!("`{value}`"),
    }
}

fn row(flag: &Arg) -> String {
    let help = flag
        .get_long_help()
        .or(flag.get_help())
        .map(|help| format!("{}.", help.to_string().trim_end_matches('.')));
    let has_value = flag.get_action().takes_values();
    let listed = |words: Vec<String>, start: &str| {
        (has_value && !words.is_empty()).then(|| format!("{start} `{}`.", words.join("`, `")))
    };
    let choices = listed(
        flag.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect(),
        "It is one of",
    );
    let default = listed(
        flag.get_default_values().iter().map(|value| value.display().to_string()).collect(),
        "The default is",
    );
    let variable = flag.get_env().map(|name| format!("It can be set by `{}`.", name.display()));
    format!(
        "| {} | {} |\n",
        cell(&name(flag)),
        cell(&[help, choices, default, variable].into_iter().flatten().collect::<Vec<_>>().join(" "))
    )
}

fn flags(command: &Command) -> impl Iterator<Item = &Arg> {
    command
        .get_arguments()
        .filter(|flag| !flag.is_hide_set() && !["help", "version"].contains(&flag.get_id().as_str()))
}

/// Returns the commands that can be run, each with its whole name.
fn leaves<'a>(command: &'a Command, path: &str) -> Vec<(String, &'a Command)> {
    let inner = command.get_subcommands().filter(|own| !own.is_hide_set() && own.get_name() != "help");
    let found: Vec<_> = inner.flat_map(|own| leaves(own, &format!("{path} {}", own.get_name()))).collect();
    if found.is_empty() { vec![(path.to_owned(), command)] } else { found }
}

pub fn markdown(mut weir: Command) -> String {
    const HEADER: &str = "\n| argument | meaning |\n|---|---|\n";
    weir.build();
    let (commands, mut uses) = (leaves(&weir, "weir"), BTreeMap::<String, usize>::new());
    commands
        .iter()
        .flat_map(|(_, command)| flags(command))
        .for_each(|flag| *uses.entry(row(flag)).or_default() += 1);
    let about = |command: &Command| {
        command
            .get_about()
            .map(|about| format!("{}.", about.to_string().trim_end_matches('.')))
            .unwrap_or_default()
    };
    let section = |(path, command): &(String, &Command)| {
        let (common, own): (Vec<_>, Vec<_>) =
            flags(command).filter(|flag| !flag.is_global_set()).partition(|flag| uses[&row(flag)] >= COMMON);
        let mut text = format!("\n## {path}\n\n{}\n", about(command));
        text.extend(own.first().map(|_| HEADER.to_owned()).into_iter().chain(own.into_iter().map(row)));
        if !common.is_empty() {
            text += &format!(
                "\nOf the [common flags](#common-flags), it takes {}.\n",
                common.into_iter().map(name).collect::<Vec<_>>().join(", ")
            );
        }
        text
    };
    let index: String = commands
        .iter()
        .map(|(path, command)| {
            format!("| [`{path}`](#{}) | {} |\n", path.replace(' ', "-"), cell(&about(command)))
        })
        .collect();
    let common: String =
        uses.iter().filter(|(_, count)| **count >= COMMON).map(|(row, _)| row.as_str()).collect();
    format!(
        "# Commands and flags\n\n[The command line](../cli.md) explains exit statuses and JSON output.\n\n| command | what it does |\n|---|---|\n{index}\n\
        ## Common flags\n\nEvery command takes `--json` and `--server`.\n{HEADER}{common}{}",
        commands.iter().map(section).collect::<String>()
    )
}
