//! Starts an operator's program, in a directory that holds its files.

use std::{
    collections::BTreeMap,
    env, fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use anyhow::{Context, ensure};
use rustix::fs::{Access, access};
use tempfile::TempDir;
use tokio::{
    io::BufReader,
    process::{ChildStdin, ChildStdout},
};
use weir_model::catalog::stays_inside;
use weir_proto::v1 as pb;

use super::program::{Process, Program};
use crate::{
    api::{OperatorContext, OperatorSpec, host::Host},
    transforms::external::settings::ExternalSettings,
};

/// A program inherits only these variables, since the rest of the agent's environment may hold secrets.
const INHERITED: [&str; 9] =
    ["PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "PYTHONPATH", "VIRTUAL_ENV", "JAVA_HOME"];

pub struct Launcher {
    name: String,
    config: ExternalSettings,
    program: PathBuf,
    directory: TempDir,
    context: OperatorContext,
}

/// Returns the program's path, which is relative if it is one of the operator's own files.
pub fn find_program(
    config: &ExternalSettings,
    files: &BTreeMap<String, pb::CarriedFile>,
    host: &Host,
) -> anyhow::Result<PathBuf> {
    let name = config.command.first().context("no program is named")?;
    ensure!(
        host.programs.iter().any(|allowed| allowed == name || allowed == "*"),
        "the agent does not allow the program `{name}`; start it with --allow-program {name}"
    );
    let runs = |path: &PathBuf| path.is_absolute() && path.is_file() && access(path, Access::EXEC_OK).is_ok();
    if !name.contains('/') {
        let found = env::split_paths(&env::var_os("PATH").unwrap_or_default())
            .map(|directory| directory.join(name))
            .find(runs);
        return found.with_context(|| {
            format!("there is no `{name}` on the agent's PATH; for one of `files`, write ./{name}")
        });
    }
    let own = |(file, carried): (&String, &pb::CarriedFile)| {
        carried.executable && Path::new(".").join(file) == Path::new(".").join(name)
    };
    ensure!(
        runs(&name.into()) || files.iter().any(own),
        "{name} is not an executable file, on the node or among `files`"
    );
    Ok(name.into())
}

impl Launcher {
    pub fn new(
        config: &ExternalSettings,
        spec: &OperatorSpec,
        context: &OperatorContext,
    ) -> anyhow::Result<Launcher> {
        let program = find_program(config, &spec.files, &context.host)?;
        let directory =
            tempfile::Builder::new().prefix(&spec.name).suffix(".files").tempdir_in(&context.host.scratch);
        let directory = directory.context("cannot make a directory for its program")?;
        // The files are copied, since a program may change them.
        for (name, file) in spec.files.iter().filter(|(name, _)| stays_inside(name)) {
            let (from, to) = (spec.file(name, context)?, directory.path().join(name));
            let copy = || {
                to.parent().map_or(Ok(()), fs::create_dir_all)?;
                fs::copy(from, &to)?;
                fs::set_permissions(
                    &to,
                    fs::Permissions::from_mode(if file.executable { 0o700 } else { 0o600 }),
                )
            };
            copy().with_context(|| format!("cannot write {}", to.display()))?;
        }
        let program = directory.path().join(program);
        Ok(Launcher {
            name: spec.name.clone(),
            config: config.clone(),
            program,
            directory,
            context: context.clone(),
        })
    }

    pub fn is_stopping(&self) -> bool {
        self.context.stopping.is_cancelled()
    }

    /// Starts the program as the worker's child, so that it runs in the worker's cgroup.
    pub fn launch(&self) -> anyhow::Result<Program> {
        let call_timeout = Duration::from_secs_f64(self.config.timeout_seconds);
        Program::start(self.command()?, &self.name, call_timeout, &self.context)
    }

    /// Starts a program that talks in lines on its standard input and output.
    pub fn launch_piped(&self) -> anyhow::Result<(Process, ChildStdin, BufReader<ChildStdout>)> {
        let mut command = self.command()?;
        // Python would otherwise keep its lines back until it has a few kilobytes of them.
        command.env("PYTHONUNBUFFERED", "1");
        let mut process = Process::spawn(command, &self.name, true, &self.context)?;
        let (input, output) = process
            .child
            .stdin
            .take()
            .zip(process.child.stdout.take())
            .context("its program has no pipes")?;
        Ok((
            process,
            ChildStdin::from_std(input)?,
            BufReader::with_capacity(64 << 10, ChildStdout::from_std(output)?),
        ))
    }

    fn command(&self) -> anyhow::Result<Command> {
        let mut command = Command::new(&self.program);
        command.args(self.config.command.iter().skip(1)).current_dir(&self.directory).env_clear();
        command.envs(INHERITED.into_iter().filter_map(|name| Some((name, env::var_os(name)?))));
        for (name, secret) in &self.config.secrets {
            command.env(name, self.context.host.secret(secret)?);
        }
        command.env("WEIR_SETTINGS", &self.config.settings);
        let temporary = self.directory.path().join(".tmp");
        fs::create_dir_all(&temporary).context("cannot make a directory for its temporary files")?;
        command.env("TMPDIR", temporary);
        Ok(command)
    }
}
