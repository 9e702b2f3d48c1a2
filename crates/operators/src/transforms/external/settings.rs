//! The settings of an external operator.

use std::collections::BTreeMap;

use weir_model::{
    Problems,
    catalog::{
        Admission, FieldUse, Secret, Settings,
        network::secret,
        settings::{duration, names},
        stays_inside,
    },
    reader::{Field, Fields},
};

/// The timeout is bounded because a move waits for a call in progress.
const LONGEST_TIMEOUT_SECONDS: f64 = 60.0;

const DEFAULT_TIMEOUT_SECONDS: f64 = 10.0;

#[derive(Clone, Debug, PartialEq)]
pub struct ExternalSettings {
    /// The first item is the program, and the rest are its arguments.
    pub command: Vec<String>,
    /// Each name is that of a file or of a directory.
    pub files: Vec<String>,
    /// The text is a JSON object.
    pub settings: String,
    /// The key is the environment variable in which the program gets the secret.
    pub secrets: BTreeMap<String, Secret>,
    pub timeout_seconds: f64,
    /// Weir holds a state and a timer for each key that these fields give.
    pub key: Vec<String>,
}

impl ExternalSettings {
    /// Returns the names of the settings that plainly hold a secret, at any depth.
    pub fn secrets_in_settings(&self) -> Vec<String> {
        use serde_json::Value;
        let endings = [
            "password",
            "passwd",
            "secret",
            "token",
            "api_key",
            "apikey",
            "credential",
            "credentials",
            "access_key",
            "private_key",
            "secret_key",
            "passphrase",
        ];
        let (mut found, mut pending) = (Vec::new(), Vec::from_iter(serde_json::from_str(&self.settings)));
        while let Some(value) = pending.pop() {
            match value {
                Value::Array(items) => pending.extend(items),
                Value::Object(entries) => entries.into_iter().for_each(|(name, value)| {
                    let plain = name.to_lowercase().replace('-', "_");
                    // A number under `token` may be a count, but not one under `password`.
                    let is_named_so = endings.iter().any(|ending| plain.ends_with(ending))
                        && (value.is_string() || (value.is_number() && plain.contains("pass")));
                    if is_named_so || value.as_str().is_some_and(has_password) {
                        found.push(name);
                    }
                    pending.push(value);
                }),
                _ => {}
            }
        }
        found
    }
}

/// Returns whether the URL holds a password, as `postgres://user:password@host` does.
fn has_password(url: &str) -> bool {
    let authority = url.split_once("://").and_then(|(_, rest)| rest.split('/').next());
    authority.and_then(|authority| authority.split_once('@')).is_some_and(|(user, _)| user.contains(':'))
}

fn named_secret(name: &str, field: &Field) -> Option<Secret> {
    let is_variable = name.starts_with(|c: char| c.is_ascii_alphabetic())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    // The loader and the interpreters take code from such variables, past the agent's --allow-program.
    let loads_code = ["LD_", "PYTHON", "NODE_", "PERL", "RUBY", "JAVA_", "JDK_", "BASH_", "GCONV_"];
    if !is_variable
        || name == "PATH"
        || name.starts_with("WEIR_")
        || loads_code.iter().any(|own| name.starts_with(own))
    {
        return field.fail(format!("`{name}` cannot be a secret's variable"), "call it, say, DB_PASSWORD");
    }
    secret(field)
}

pub fn external(fields: &Fields) -> Option<ExternalSettings> {
    let (key, timeout_seconds) = (names(fields, "key"), timeout(fields));
    Some(ExternalSettings { key, timeout_seconds, ..program(fields)? })
}

pub fn timeout(fields: &Fields) -> f64 {
    let seconds = fields.get("timeout").and_then(duration).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
    if seconds > LONGEST_TIMEOUT_SECONDS {
        fields.refuse("timeout", "this is too long", "use at most 60s");
    }
    seconds
}

/// Reads what it takes to start any program.
pub fn program(fields: &Fields) -> Option<ExternalSettings> {
    let (files, key, timeout_seconds) = (names(fields, "files"), Vec::new(), DEFAULT_TIMEOUT_SECONDS);
    if let Some(file) = files.iter().find(|file| file.is_empty() || !stays_inside(file)) {
        let fix = "put it beside the pipeline's file or below that, and name it from there";
        fields.refuse("files", &format!("`{file}` has no place in the program's directory"), fix);
    }
    let settings = fields.get("settings").and_then(|field| field.table(|value| Some(value.json())));
    let settings = serde_json::Value::from_iter(settings.unwrap_or_default()).to_string();
    let secrets = fields.get("secrets").and_then(|field| field.named_table(named_secret)).unwrap_or_default();
    let field = fields.require("command", "[python3, operator.py]")?;
    match field.list(|word| word.code())? {
        command if command.first().is_none_or(String::is_empty) => {
            field.fail("no program is named", "write it like [python3, operator.py]")
        }
        command => Some(ExternalSettings { command, files, settings, secrets, timeout_seconds, key }),
    }
}

impl Settings for ExternalSettings {
    fn fields(&self) -> FieldUse {
        FieldUse::default().reading("key", &self.key)
    }

    fn has_state(&self) -> bool {
        true
    }

    fn is_program(&self) -> bool {
        true
    }

    /// A program's timers may have any length, so they are kept as exact as one of a second would be.
    fn timeout_seconds(&self) -> Option<f64> {
        (!self.key.is_empty()).then_some(1.0)
    }

    fn holds_events(&self) -> bool {
        true
    }

    fn carried_files(&self) -> Vec<(&'static str, &str)> {
        self.files.iter().map(|file| ("files", &**file)).collect()
    }

    fn continues(&self, old: &dyn Settings) -> bool {
        old.get::<Self>()
            .is_some_and(|old| self.command == old.command && (old.key.is_empty() || self.key == old.key))
    }

    fn admit(&self, own: &Admission, problems: &mut Problems) {
        for name in self.secrets_in_settings() {
            let fix = "name it under `secrets`, as {env: WEIR_SECRET_NAME} or {file: PATH}";
            problems.add_secret(format!("{}.config.settings", own.at), &format!("`{name}`"), fix);
        }
    }
}
