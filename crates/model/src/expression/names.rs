//! The names in an expression: functions that must exist, and fields that are called like a type.

use cel::{
    ExecutionError, IdedExpr,
    common::ast::{CallExpr, Expr, LiteralValue, operators},
};

use super::{STANDARD_LIBRARY, children};
use crate::basics::problem::suggest;

/// No identifier can contain this character.
const FIELD_MARK: char = '#';
/// This list serves only for suggestions. The library itself says which functions exist.
const COMMON_FUNCTIONS: &str = "startsWith endsWith contains matches size int double string split join replace \
    substring indexOf trim lowerAscii upperAscii math.abs math.round math.floor math.ceil math.sqrt \
    math.greatest math.least parseTime formatTime timeParts";

fn is_declared(expr: Expr) -> bool {
    !matches!(
        STANDARD_LIBRARY.resolve(&IdedExpr { id: 0, expr }),
        Err(ExecutionError::UndeclaredReference(_))
    )
}

pub(super) fn is_namespace(node: &IdedExpr) -> bool {
    matches!(&node.expr, Expr::Ident(name) if ["math", "strings", "optional"].contains(&name.as_str()))
}

/// Returns the first function that the library lacks, with a fix. The library has no list to look in, so each
/// function is called with nulls: one that exists then complains of their type.
pub(super) fn unknown_function(node: &mut IdedExpr) -> Option<(String, String)> {
    if let Expr::Call(CallExpr { func_name, target, args }) = &node.expr
        && func_name.starts_with(char::is_alphabetic)
    {
        let null = || IdedExpr { id: 0, expr: Expr::Literal(LiteralValue::Null) };
        let target =
            target.as_deref().map(|own| Box::new(if is_namespace(own) { own.clone() } else { null() }));
        let args = args.iter().map(|_| null()).collect();
        if !is_declared(Expr::Call(CallExpr { func_name: func_name.clone(), target, args })) {
            return Some((func_name.clone(), suggest(func_name, COMMON_FUNCTIONS.split_whitespace())));
        }
    }
    children(&mut node.expr).into_iter().find_map(unknown_function)
}

/// Marks the fields that are called like one of CEL's types, which would otherwise stand in for one that
/// is missing. Such a name means the type only where it is compared with a call of `type()`.
pub(super) fn hide_type_names(node: &mut IdedExpr) {
    let is_type_of = |node: &IdedExpr| matches!(&node.expr, Expr::Call(call) if call.func_name == "type");
    let mark = |name: &mut String| name.extend(is_declared(Expr::Ident(name.clone())).then_some(FIELD_MARK));
    match &mut node.expr {
        Expr::Ident(name) => mark(name),
        Expr::Comprehension(each) => mark(&mut each.iter_var),
        Expr::Call(call)
            if [operators::EQUALS, operators::NOT_EQUALS, operators::IN]
                .contains(&call.func_name.as_str())
                && call.args.iter().any(is_type_of) =>
        {
            return call.args.iter_mut().filter(|side| is_type_of(side)).for_each(hide_type_names);
        }
        _ => {}
    }
    children(&mut node.expr).into_iter().for_each(hide_type_names);
}

/// Returns the fields that must be there, sorted. Those that are called like a type must have been marked.
pub(super) fn fields(node: &mut IdedExpr) -> Vec<String> {
    let (mut found, tested) = (read(node), tested(node));
    found.retain(|name| !tested.contains(name));
    found.sort_unstable();
    found.dedup();
    found
}

fn is_record(node: &IdedExpr) -> bool {
    matches!(&node.expr, Expr::Ident(name) if name == super::WHOLE_RECORD)
}

fn literal(node: &IdedExpr) -> Option<String> {
    if let Expr::Literal(LiteralValue::String(text)) = &node.expr { Some(text.to_string()) } else { None }
}

/// Returns the fields whose presence is tested.
fn tested(node: &mut IdedExpr) -> Vec<String> {
    match &mut node.expr {
        Expr::Select(select) if select.test && is_record(&select.operand) => vec![select.field.clone()],
        Expr::Call(call) if call.func_name == operators::IN && call.args.last().is_some_and(is_record) => {
            call.args.iter().filter_map(literal).collect()
        }
        other => children(other).into_iter().flat_map(tested).collect(),
    }
}

fn read(node: &mut IdedExpr) -> Vec<String> {
    match &mut node.expr {
        Expr::Select(select) if is_record(&select.operand) => vec![select.field.clone()],
        Expr::Call(call)
            if call.func_name == operators::INDEX && call.args.first().is_some_and(is_record) =>
        {
            call.args.iter().filter_map(literal).collect()
        }
        Expr::Ident(name) if name.starts_with('@') || name == super::WHOLE_RECORD => Vec::new(),
        Expr::Ident(name) if is_declared(Expr::Ident(name.clone())) => Vec::new(),
        Expr::Ident(name) => vec![as_written(name).to_owned()],
        Expr::Call(CallExpr { target: Some(target), args, .. }) if is_namespace(target) => {
            args.iter_mut().flat_map(read).collect()
        }
        Expr::Comprehension(each) => {
            let bound: Vec<_> =
                [Some(&each.iter_var), each.iter_var2.as_ref()].into_iter().flatten().cloned().collect();
            let mut inside = read(&mut each.loop_step);
            inside.retain(|name| bound.iter().all(|own| as_written(own) != name));
            [inside, read(&mut each.iter_range)].concat()
        }
        other => children(other).into_iter().flat_map(read).collect(),
    }
}

/// Returns each variable, with the members that are taken from it.
pub(super) fn paths(node: &mut IdedExpr) -> Vec<String> {
    fn path(node: &IdedExpr) -> Option<String> {
        let (parent, member) = match &node.expr {
            Expr::Ident(name) => return Some(as_written(name).to_owned()),
            Expr::Select(select) => (&*select.operand, select.field.clone()),
            Expr::Call(call) if call.func_name == operators::INDEX => match &call.args[..] {
                [parent, IdedExpr { expr: Expr::Literal(LiteralValue::String(key)), .. }] => {
                    (parent, key.to_string())
                }
                _ => return None,
            },
            _ => return None,
        };
        path(parent)
            .map(|parent| if parent == super::WHOLE_RECORD { member } else { format!("{parent}.{member}") })
    }
    path(node)
        .map_or_else(|| children(&mut node.expr).into_iter().flat_map(paths).collect(), |path| vec![path])
}

pub(super) fn as_written(variable: &str) -> &str {
    variable.trim_end_matches(FIELD_MARK)
}
