//! `fencepost::transaction`, and the examples. `cases/` is compiled once for each database.

#![allow(clippy::duplicate_mod)]

mod examples;
mod mariadb;
mod particular;
mod schemas;
pub(crate) mod site;
mod tokio_postgres;

/// Makes a test of each function of `cases/`, which gets a database of its own.
macro_rules! tests {
    (@one [$($needs:meta)?] $(#[$gate:meta])* $file:ident::$case:ident) => {
        #[tokio::test]
        $(#[$gate])*
        $(#[$needs])?
        async fn $case() {
            let test = concat!(module_path!(), "::", stringify!($case));
            cases::bench::Bench::run(test, cases::$file::$case).await;
        }
    };
    ($needs:tt $($(#[$gate:meta])* $file:ident::$case:ident,)*) => {
        $(tests!(@one $needs $(#[$gate])* $file::$case);)*
    };
}

macro_rules! every_case {
    ($needs:tt) => {
        tests! { $needs
            lock::the_lock_keeps_a_count_exact_at_every_level,
            lock::a_busy_lock_leaves_the_transaction_and_its_settings_alone,
            lock::a_waiter_gets_the_lock_when_its_holder_rolls_back,
            lock::lock_names_are_bytes_within_limits,
            lock::pruning_takes_only_idle_rows,
            lock::first_use_neither_commits_nor_spoils,
            lock::many_can_create_the_tables_at_once,
            fence::the_database_refuses_an_older_holder_at_every_level,
            fence::an_older_holder_that_waits_for_a_newer_one_is_refused,
            fence::a_caller_who_ignores_a_refusal_commits_nothing,
            fence::a_rolled_back_fence_refuses_nobody,
            fence::only_a_live_exclusive_guard_fences,
            fence::another_store_gets_an_error_with_a_step_that_works,
            fence::the_documented_sql_and_fence_refuse_each_other,
            fence::several_locks_fence_together,
            stamp::no_stale_holder_gets_past_a_pruned_fence,
            driver::another_driver_locks_fences_and_runs_once,
            driver::another_driver_is_refused_under_autocommit,
            driver::another_driver_commits_no_part_of_a_dropped_call,
            once::a_record_can_be_read_and_forgotten,
            once::duplicates_at_once_credit_once_at_every_level,
            once::a_duplicate_takes_over_from_a_rollback,
            once::a_failure_or_a_panic_is_undone_and_not_recorded,
            once::a_duplicate_can_refuse_to_wait,
            once::scopes_keys_and_fingerprints_tell_requests_apart,
            once::a_result_that_cannot_be_given_never_causes_a_second_run,
            once::records_expire_and_go_by_themselves,
            once::a_record_is_kept_for_good_by_default,
            once::work_that_outlasts_its_keep_is_still_recorded,
            once::once_nests_and_repeats_in_one_transaction,
            stored::format_1_still_opens,
            stored::a_newer_format_is_refused_and_left_alone,
            cancel::every_call_can_be_dropped_at_every_await,
            cancel::a_dropped_wait_leaves_the_pool_sound,
            crash::killed_workers_leave_every_balance_exact,
        }
    };
}

/// What cannot happen on SQLite, whose writers take turns.
macro_rules! every_server_case {
    ($needs:tt) => {
        tests! { $needs
            server::new_names_do_not_disturb_each_other,
            server::a_deadlock_means_retry_and_nothing_of_it_commits,
            server::a_deadlock_inside_the_work_records_nothing,
            server::a_closure_cannot_hide_that_the_transaction_is_gone,
            server::a_snapshot_from_before_the_last_holder_means_retry,
            server::waiting_before_the_first_read_needs_no_retry,
            server::calls_in_a_row_need_no_retry,
            server::a_read_after_the_callers_own_row_lock_is_fresh,
            server::a_waiter_at_a_names_first_use_holds_it_and_reads_nothing_stale,
            server::a_fence_inside_once_can_ask_for_a_retry,
            server::pruning_passes_over_a_held_lock,
            server::a_user_who_cannot_create_tables_can_use_them,
            stamp::the_routine_and_fence_refuse_each_other,
            stamp::the_routine_waits_its_turn_and_reads_nothing_stale,
            stamp::the_routine_refuses_a_bad_stamp_and_autocommit,
            stamp::the_routine_is_added_to_tables_that_lack_it,
            upkeep::a_locked_table_is_waited_for_no_longer_than_a_row,
            upkeep::a_sweep_that_meets_another_fails_nobody,
            pause::a_frozen_holder_with_the_lock_in_the_database,
            #[cfg(feature = "redis")]
            pause::a_frozen_holder_with_the_lock_on_redis,
            #[cfg(feature = "zookeeper")]
            pause::a_frozen_holder_with_the_lock_on_zookeeper,
        }
    };
}

#[path = "."]
mod sqlite {
    type Db = sqlx::Sqlite;
    const KIND: super::site::Kind = super::site::Kind::Sqlite;
    #[allow(dead_code, reason = "the servers' cases are not run")]
    mod cases;
    every_case!([]);
}

#[path = "."]
mod postgres {
    type Db = sqlx::Postgres;
    const KIND: super::site::Kind = super::site::Kind::Postgres;
    mod cases;
    every_case!([ignore = "needs postgresql: run scripts/test"]);
    every_server_case!([ignore = "needs postgresql, redis-server and zookeeper: run scripts/test"]);
}

#[path = "."]
mod mysql {
    type Db = sqlx::MySql;
    const KIND: super::site::Kind = super::site::Kind::MySql;
    mod cases;
    every_case!([ignore = "needs mariadb-server: run scripts/test"]);
    every_server_case!([
        ignore = "needs mariadb-server, redis-server and zookeeper: run scripts/test"
    ]);
}
