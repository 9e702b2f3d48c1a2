//! Runs one suite of tests on both databases, and tests what is particular to each.

mod suite;

use std::{sync::Arc, time::Duration};

use weir_control::state::State;
use weir_integration_tests::Postgres;
use weir_mesh::Shutdown;
use weir_operators::CATALOG;

use super::{
    Store, backup,
    postgres::{Fence, LEASE, Lease, Server},
    sql::values,
};

/// Each call opens the same store again.
type Open<'a> = &'a dyn Fn() -> Store;

fn lead(server: &Arc<Server>, address: &str) -> Fence {
    let (lease, give_up) = (Lease::new(server), std::time::Instant::now() + 10 * LEASE);
    Lease::prepare(server).unwrap();
    loop {
        if let Some(holder) = lease.take(address).unwrap() {
            return Fence { term: holder.term, lost: Shutdown::new() };
        }
        assert!(std::time::Instant::now() < give_up);
        std::thread::sleep(Duration::from_millis(100));
    }
}

fn postgres() -> Option<(Postgres, Arc<Server>)> {
    let postgres = Postgres::start(None)?;
    let server = Server::parse(&postgres.url()).unwrap().into();
    Some((postgres, server))
}

macro_rules! on_both {
    ($($test:ident),* $(,)?) => {
        mod on_sqlite {$(
            #[test]
            fn $test() {
                let directory = tempfile::tempdir().unwrap();
                super::suite::$test(&|| super::Store::open(&directory.path().join("db")).unwrap());
            }
        )*}
        mod on_postgres {$(
            #[test]
            fn $test() {
                let Some((_postgres, server)) = super::postgres() else { return };
                let fence = super::lead(&server, "a");
                super::suite::$test(&|| super::Store::on(&server, fence.clone()));
            }
        )*}
    };
}

on_both!(
    what_is_saved_is_loaded_again,
    a_write_that_fails_leaves_nothing,
    a_definition_that_was_stored_whole_is_split_up,
    decisions_are_found_by_pipeline_team_and_change,
    only_old_decisions_that_have_ended_are_pruned,
    routine_decisions_push_out_no_move_and_the_oldest_inputs_go_first,
    a_draft_is_listed_once_its_record_has_come_or_is_given_up_on,
    savings_are_summed_by_the_minute_or_the_hour_and_old_ones_are_forgotten,
    history_is_kept_for_thirty_days_at_coarser_steps,
    audit_entries_are_found_by_caller_subject_and_team,
);

#[test]
fn a_newer_schema_is_refused_untouched() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("db");
    rusqlite::Connection::open(&path).unwrap().pragma_update(None, "user_version", 99).unwrap();
    let before = std::fs::read(&path).unwrap();
    assert!(format!("{:#}", Store::open(&path).err().unwrap()).contains("schema version 99"));
    assert_eq!(std::fs::read(&path).unwrap(), before);

    let Some((postgres, server)) = postgres() else { return };
    Lease::prepare(&server).unwrap();
    postgres.ask("UPDATE weir.version SET version = 99").unwrap();
    assert!(Lease::prepare(&server).unwrap_err().to_string().contains("schema version 99"));
}

#[test]
fn a_leader_that_hangs_in_a_transaction_is_replaced_and_can_write_nothing() {
    let Some((_postgres, server)) = postgres() else { return };
    let fence = lead(&server, "old");
    let (hung, mut idle) =
        (Store::on(&server, Fence { lost: Shutdown::new(), ..fence }), Store::on(&server, fence.clone()));
    assert!(Lease::new(&server).take("new").unwrap().is_none());
    hung.0.begin().unwrap();
    hung.0.one("UPDATE store SET generation = 7 RETURNING generation", values![]).unwrap();
    assert!(Lease::new(&server).renew(fence.term).unwrap());

    let new = Store::on(&server, lead(&server, "new"));
    assert!(hung.0.commit().is_err() && !Lease::new(&server).renew(fence.term).unwrap());
    let state = new.load(CATALOG).unwrap();
    let refusal = idle.save(&state, &State { generation: 9, ..state.clone() }, &mut []).unwrap_err();
    assert!(refusal.to_string().contains("no longer leads") && fence.lost.is_cancelled());
    assert_eq!(new.load(CATALOG).unwrap().generation, 0);
}

#[test]
fn a_commit_whose_outcome_is_unknown_ends_the_term() {
    let Some((mut postgres, server)) = postgres() else { return };
    let fence = lead(&server, "a");
    let store = Store::on(&server, fence.clone());
    let outcome =
        store.0.write(|| store.0.one("SELECT generation FROM store", values![]).map(|_| postgres.crash()));
    assert!(outcome.unwrap_err().to_string().contains("not known") && fence.lost.is_cancelled());
}

#[test]
fn a_backup_goes_from_sqlite_to_postgres_and_back_whole() {
    let Some((postgres, server)) = postgres() else { return };
    let directory = tempfile::tempdir().unwrap();
    let [first, cache, last] = ["first", "cache", "last"].map(|name| directory.path().join(name));
    [&first, &cache].iter().for_each(|own| std::fs::create_dir(own).unwrap());
    suite::fill(&mut Store::open(&first.join(super::FILE)).unwrap());
    let keep = |mut made: std::fs::File| {
        std::io::copy(&mut made, &mut std::fs::File::create(directory.path().join("backup")).unwrap())
            .unwrap();
        directory.path().join("backup")
    };
    let file = keep(backup::make(&first, None).unwrap());
    backup::restore_to_postgres(&file, &postgres.url(), false).unwrap();
    assert!(
        backup::restore_to_postgres(&file, &postgres.url(), false)
            .err()
            .unwrap()
            .to_string()
            .contains("has a store already")
    );
    backup::restore(&keep(backup::make(&cache, Some(&server)).unwrap()), &last, false).unwrap();

    let [first, last] = [first, last].map(|own| Store::open(&own.join(super::FILE)).unwrap());
    let query = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT IN ('sqlite_sequence', 'store', 'nodes')";
    for table in first.0.rows(query, values![], |row| Ok(row.text(0)?.to_owned())).unwrap() {
        let rows = |store: &Store| {
            let rows = store
                .0
                .rows(&format!("SELECT * FROM {table}"), values![], |row| Ok(format!("{:?}", row.0)))
                .unwrap();
            std::collections::BTreeSet::from_iter(rows)
        };
        assert!(!rows(&first).is_empty() && rows(&first) == rows(&last), "{table}");
    }
    let [first, last] = [first, last].map(|store| store.load(CATALOG).unwrap());
    assert!(
        first.store_id == last.store_id && last.nodes["gw"].drained && last.generation > first.generation
    );
}

#[test]
fn no_error_about_a_url_shows_its_password() {
    for url in [
        "mysql://u:hunter2@db/x",
        "postgres://u:hunter2@db:port/x",
        "postgres://u:hunter2@db/x?sslmode=no",
        "postgres://u:hunter2@db/x?a=b",
    ] {
        let message = Server::parse(url).err().unwrap().0;
        assert!(message.starts_with("--store") && !message.contains("hunter2"), "{message}");
    }
}
