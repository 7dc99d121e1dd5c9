/* Chain: several of the other operators as one node, so that they share one plan. Between separate nodes the threads
 * stop reading weights, which costs a small model a fifth of its decoding speed.
 *
 * Member N has attributes "N.operator", "N.<its own attribute>", and a wire for each of its ports: "N.in.<port>" and
 * "N.out.<port>". Wires number the node's outputs, and then its inputs. Output 0 is the cache. The others are float,
 * and members may write and read them again and again. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "operators/operator.h"

enum { MOST_MEMBERS = 1 << 16, ABSENT = MAX_SIZE };

static const Port inputs[] = {{"operands", ANY_TENSOR}};
static const Port outputs[] = {{"cache", UINT8_TENSOR}, {"results", FLOAT_TENSOR}};

typedef struct {
  const Operator *definition;
  void *settings;
  Wires wires;
} Member;

typedef struct {
  size_t member_count, output_count, operand_count;
  Member *members;
  Tensor *constants;
} Settings;

static uint32_t read_wire(Call *call, const char *side, const Port *port, int64_t fallback) {
  char name[32];
  snprintf(name, sizeof name, "%s.%s", side, port->name);
  return (uint32_t)size_attribute(call, name, 0, fallback);
}

static void configure_member(Call *call, Member *member, size_t output_count) {
  const char *names[MEMBER_KINDS];
  for (size_t i = 0; i < MEMBER_KINDS; i++) names[i] = member_operators[i]->name;
  const Operator *definition = member_operators[choice_attribute(call, "operator", names, MEMBER_KINDS, -1)];
  call->definition = member->definition = definition;
  for (size_t i = 0; i < definition->input_count; i++) {
    const Port *port = definition->inputs + i;
    const size_t wire = member->wires.inputs[i] = read_wire(call, "in", port, ABSENT);
    /* Ids and positions are checked before anything runs, so no member may write them. */
    require(call, wire >= output_count || (wire > 0 && port->type == FLOAT_TENSOR), "input %s is miswired", port->name);
  }
  for (size_t i = 0; i < definition->output_count; i++) {
    const Port *port = definition->outputs + i;
    const size_t wire = member->wires.outputs[i] = read_wire(call, "out", port, -1);
    require(call, wire < output_count && (wire > 0) == (port->type == FLOAT_TENSOR), "output %s is miswired", port->name);
  }
  member->settings = calloc(1, definition->settings_bytes + 1);
  if (require(call, member->settings, "out of memory") && definition->configure)
    definition->configure(call, member->settings);
}

static void configure(Call *call, void *memory) {
  Settings *settings = memory;
  const size_t count = size_attribute(call, "members", 1, -1);
  settings->output_count = size_attribute(call, "outputs", 2, -1);
  if (!require(call, count <= MOST_MEMBERS && settings->output_count <= MOST_MEMBERS, "there are too many members")) return;
  settings->constants = constant_operands(call, settings->output_count);
  settings->operand_count = call->operand_count;
  settings->members = calloc(count, sizeof(Member));
  require(call, settings->members, "out of memory");
  while (settings->member_count < count && !call->fault) {
    Call inner = *call;
    snprintf(inner.prefix, sizeof inner.prefix, "%u.", (unsigned)settings->member_count);
    configure_member(&inner, settings->members + settings->member_count++, settings->output_count);
    call->fault = inner.fault;
  }
}

static void release(void *memory) {
  const Settings *settings = memory;
  for (size_t i = 0; i < settings->member_count; i++) free(settings->members[i].settings);
  free(settings->members);
  free(settings->constants);
}

static void plan(Call *call, const void *memory) {
  const Settings *settings = memory;
  Call inner = *call;
  inner.output_count = settings->output_count;
  inner.operand_count = settings->operand_count;
  inner.operands = call_memory(&inner, inner.operand_count * sizeof(Tensor));
  if (inner.operands) memcpy(inner.operands, settings->constants, inner.operand_count * sizeof(Tensor));
  for (const Member *member = settings->members; member < settings->members + settings->member_count && !inner.fault;
       member++) {
    inner.definition = member->definition;
    inner.wires = &member->wires;
    member->definition->plan(&inner, member->settings);
  }
  call->fault = inner.fault;
}

const Operator chain_operator = {"Chain", inputs, outputs, 1, 1, COUNT(outputs), sizeof(Settings), configure, plan, release};
