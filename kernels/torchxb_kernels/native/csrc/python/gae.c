/* Generalised advantage estimation, bit for bit as SB3's NumPy loop does it in float32. Fused
 * multiply-adds would change the bits: setup.py turns them off. */
#include "python/array.h"

typedef struct {
    const float *rewards, *values, *starts, *last_values, *last_dones;
    float *advantages, *returns;
    size_t steps, envs;
    float gamma, gamma_lambda;
} Rollout;

/* Each step depends on the one after it, so `lanes` environments are computed side by side instead. */
ALWAYS_INLINE void estimate(const Rollout *r, size_t first, size_t lanes) {
    enum { MOST_LANES = 8 };
    float advantage[MOST_LANES], next_value[MOST_LANES], alive[MOST_LANES], total[MOST_LANES];
    const float gamma = r->gamma, gamma_lambda = r->gamma_lambda;
    for (size_t e = 0; e < lanes; e++) {
        advantage[e] = 0;
        next_value[e] = r->last_values[first + e];
        alive[e] = 1 - r->last_dones[first + e];
    }
    for (size_t step = r->steps; step--;) {
        size_t at = step * r->envs + first;
        for (size_t e = 0; e < lanes; e++) {
            float value = r->values[at + e];
            float delta = r->rewards[at + e] + gamma * next_value[e] * alive[e] - value;
            advantage[e] = delta + gamma_lambda * alive[e] * advantage[e];
            total[e] = advantage[e] + value;
            next_value[e] = value;
            alive[e] = 1 - r->starts[at + e];
        }
        /* These are loops because with memcpy a single lane goes through an integer register, at half the speed. */
        for (size_t e = 0; e < lanes; e++) r->advantages[at + e] = advantage[e];
        for (size_t e = 0; e < lanes; e++) r->returns[at + e] = total[e];
    }
}

/* The data of a float32 array of shape (steps, envs), or (envs,) if `steps` is 0; null for any other. */
static float *floats(PyObject *object, size_t steps, size_t envs, int flags) {
    const NdArray *array = as_numbers(object, 'f', 4, flags);
    int fits = array && array->dims == (steps ? 2 : 1) && (size_t)array->shape[array->dims - 1] == envs &&
               (!steps || (size_t)array->shape[0] == steps);
    return fits ? (float *)array->data : NULL;
}

static PyObject *gae(PyObject *module, PyObject *args) {
    PyObject *rewards, *values, *starts, *last_values, *last_dones, *advantages, *returns;
    double gamma, lambda;
    if (!PyArg_ParseTuple(args, "OOOOOddOO", &rewards, &values, &starts, &last_values, &last_dones, &gamma,
                          &lambda, &advantages, &returns))
        return NULL;
    const NdArray *shaped = as_array(rewards, 0);
    if (!shaped || shaped->dims != 2) Py_RETURN_FALSE;
    size_t steps = (size_t)shaped->shape[0], envs = (size_t)shaped->shape[1], first = 0;
    const Rollout r = {
        floats(rewards, steps, envs, 0), floats(values, steps, envs, 0), floats(starts, steps, envs, 0),
        floats(last_values, 0, envs, 0), floats(last_dones, 0, envs, 0),
        floats(advantages, steps, envs, ARRAY_WRITABLE), floats(returns, steps, envs, ARRAY_WRITABLE),
        steps, envs, (float)gamma, (float)(gamma * lambda),
    };
    if (!(r.rewards && r.values && r.starts && r.last_values && r.last_dones && r.advantages && r.returns))
        Py_RETURN_FALSE;
    for (; first + 8 <= envs; first += 8) estimate(&r, first, 8);
    for (; first + 4 <= envs; first += 4) estimate(&r, first, 4);
    for (; first < envs; first++) estimate(&r, first, 1);
    Py_RETURN_TRUE;
}

PyMethodDef txb_gae_methods[] = {{"gae", gae, METH_VARARGS, NULL}, {NULL, NULL, 0, NULL}};
