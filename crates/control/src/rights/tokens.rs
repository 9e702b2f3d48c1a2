//! Keeps the tokens of people and of automation, the groups, and the teams' quotas. Times are in seconds since 1970.

use std::sync::Arc;

use weir_model::{Problems, check_name, pipeline::LEAST_MILLICORES, refusal::Refusal};
use weir_proto::v1::{self as pb, Right};

use super::{Rights, check_grant};
use crate::state::{Access, State};

/// This holds for sign-ins, for the tokens of automation and for revoked tokens, each on their own.
const MOST_TOKENS: usize = 10_000;
const MOST_TOKENS_OF_A_MAKER: usize = 500;
/// Beyond this, the oldest of a person's sign-ins ends, so that nobody can use up the room for tokens.
const MOST_SIGN_INS: usize = 20;
const MOST_ENTRIES: usize = 1000;
const DEFAULT_SECONDS: f64 = 30.0 * 86_400.0;
const LONGEST_SECONDS: f64 = 366.0 * 86_400.0;
const ID_DIGITS: usize = 12;

fn expiry(token: &pb::AccessToken) -> i64 {
    token.expires_at.map_or(0, |time| time.seconds)
}

/// Finds a token that is still good by the hash of its secret, and returns it with its grants.
pub fn find<'a>(access: &'a Access, hash: &str, now: i64) -> Option<(&'a pb::AccessToken, Vec<pb::Grant>)> {
    let token = access.tokens.get(hash).filter(|token| expiry(token) > now)?;
    let of_groups =
        token.groups.iter().filter_map(|name| access.groups.get(name)).flat_map(|group| &group.grants);
    Some((token, token.grant.iter().chain(of_groups).cloned().collect()))
}

fn add(
    state: &mut State,
    hash: &str,
    mut token: pb::AccessToken,
    now: i64,
) -> Result<pb::AccessToken, Refusal> {
    let access = Arc::make_mut(&mut state.access);
    access.forget_expired(now);
    let alike = || access.tokens.values().filter(|own| own.grant.is_some() == token.grant.is_some());
    if alike().count() >= MOST_TOKENS {
        return Err(Refusal::LimitReached(format!("there are {MOST_TOKENS} tokens already; revoke some")));
    }
    let of_maker = alike().filter(|own| own.created_by == token.created_by);
    if token.grant.is_some() && of_maker.count() >= MOST_TOKENS_OF_A_MAKER {
        let message = format!("you have made {MOST_TOKENS_OF_A_MAKER} tokens already; revoke some");
        return Err(Refusal::LimitReached(message));
    }
    token.id = hash.chars().take(ID_DIGITS).collect();
    access.tokens.insert(hash.to_owned(), token.clone());
    Ok(token)
}

/// Makes a token for automation. `maker` is the caller's name and rights.
pub fn create(
    state: &mut State,
    request: pb::CreateTokenRequest,
    hash: &str,
    maker: (&str, &Rights),
    now: i64,
) -> Result<pb::AccessToken, Refusal> {
    let (grant, mut problems) = (request.grant.unwrap_or_default(), Problems::default());
    check_name("name", &request.name, &mut problems);
    check_grant("grant", &grant, &mut problems);
    let seconds = request.valid_for_seconds.unwrap_or(DEFAULT_SECONDS);
    if !(1.0..=LONGEST_SECONDS).contains(&seconds) {
        problems.add("valid_for_seconds", "a token is valid for 1 s to 366 days", "write it like 30d");
    }
    problems.or(())?;
    if !maker.1.covers(&grant) {
        return Err(Refusal::Denied(
            "a token can have no right that you lack; name its teams and sites".to_owned(),
        ));
    }
    let token = pb::AccessToken {
        name: request.name,
        grant: Some(grant),
        expires_at: Some(prost_types::Timestamp { seconds: now + seconds.ceil() as i64, nanos: 0 }),
        created_by: maker.0.to_owned(),
        ..Default::default()
    };
    add(state, hash, token, now)
}

/// Makes the token of a person whom the provider has vouched for.
pub fn sign_in(
    state: &mut State,
    (name, groups): (String, Vec<String>),
    hash: &str,
    (now, expires_at): (i64, i64),
) -> Result<pb::AccessToken, Refusal> {
    // A large company's tokens name hundreds of groups, which mean nothing here.
    let known: Vec<String> =
        groups.iter().filter(|name| state.access.groups.contains_key(*name)).cloned().collect();
    if known.is_empty() {
        let has = if groups.is_empty() { "none".to_owned() } else { groups.join(", ") };
        return Err(Refusal::Denied(format!(
            "{name} is in no group that has a role here (the provider names: {has:.500}); \
             an admin can add one with `weir group grant`"
        )));
    }
    let earlier: Vec<_> =
        state.access.tokens.iter().filter(|(_, own)| own.name == name && own.grant.is_none()).collect();
    let oldest = earlier.iter().min_by_key(|(_, own)| expiry(own)).filter(|_| earlier.len() >= MOST_SIGN_INS);
    if let Some(hash) = oldest.map(|(hash, _)| hash.to_string()) {
        Arc::make_mut(&mut state.access).tokens.remove(&hash);
    }
    let expires_at = Some(prost_types::Timestamp { seconds: expires_at, nanos: 0 });
    add(state, hash, pb::AccessToken { name, groups: known, expires_at, ..Default::default() }, now)
}

pub fn may_manage(rights: &Rights, token: &pb::AccessToken) -> bool {
    token.grant.as_ref().map_or(rights.over_fleet(Right::Admin), |grant| rights.covers(grant))
}

/// Revokes the tokens that `is_meant` picks, and returns them.
pub fn revoke(
    state: &mut State,
    is_meant: impl Fn(&pb::AccessToken) -> bool,
    now: i64,
) -> Vec<pb::AccessToken> {
    let access = Arc::make_mut(&mut state.access);
    access.forget_expired(now);
    let revoked: Vec<_> = access.tokens.extract_if(.., |_, token| is_meant(token)).collect();
    // Sign-ins need no record, since a restore ends them all.
    let lasting = revoked.iter().filter(|(_, token)| token.grant.is_some());
    keep_revoked(access, lasting.map(|(hash, token)| (hash.clone(), expiry(token))));
    revoked.into_iter().map(|(_, token)| token).collect()
}

/// Ends the tokens with these hashes, and remembers as many as there is room for until they would expire.
pub fn keep_revoked(access: &mut Access, revoked: impl Iterator<Item = (String, i64)>) {
    for (hash, expiry) in revoked {
        access.tokens.remove(&hash);
        if access.revoked_tokens.len() < MOST_TOKENS {
            access.revoked_tokens.insert(hash, expiry);
        }
    }
}

pub fn set_group(state: &mut State, group: pb::Group) -> Result<(), Problems> {
    let (groups, mut problems) = (&mut Arc::make_mut(&mut state.access).groups, Problems::default());
    if !(1..=512).contains(&group.name.len()) || group.name.contains(char::is_control) {
        problems.add("group.name", "this cannot be a group's name", "write it as the provider does");
    }
    problems.at_most("group.grants", group.grants.len(), 64);
    (group.grants.iter().enumerate())
        .for_each(|(index, grant)| check_grant(&format!("group.grants[{index}]"), grant, &mut problems));
    if group.grants.is_empty() {
        groups.remove(&group.name)
    } else {
        groups.insert(group.name.clone(), group)
    };
    problems.at_most("groups", groups.len(), MOST_ENTRIES);
    problems.or(())
}

pub fn set_team(state: &mut State, team: pb::Team) -> Result<(), Problems> {
    let (quotas, mut problems) = (&mut Arc::make_mut(&mut state.access).quotas, Problems::default());
    check_name("team.name", &team.name, &mut problems);
    if team.quota_millicores.is_some_and(|quota| quota < LEAST_MILLICORES) {
        let message = format!("a worker needs at least {LEAST_MILLICORES}m");
        problems.add("team.quota_millicores", message, "write it like 500m");
    }
    match team.quota_millicores {
        Some(quota) => quotas.insert(team.name, quota),
        None => quotas.remove(&team.name),
    };
    problems.at_most("teams", quotas.len(), MOST_ENTRIES);
    problems.or(())
}
